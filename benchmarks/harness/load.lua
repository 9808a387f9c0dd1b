-- Arguments: a file of requests from requests.py, and 16 characters with which this run's ids begin.
local requests, prefix, sent = {}, "", 0

local function split(text, separator)
  local pieces, start = {}, 1
  while true do
    local first, last = text:find(separator, start, true)
    pieces[#pieces + 1] = text:sub(start, (first or 0) - 1)
    if not first then return pieces end
    start = last + 1
  end
end

function init(arguments)
  local file = assert(io.open(arguments[1], "rb"))
  for line in file:lines() do
    local size, id = line:match("(%d+) (%S+)")
    local message = file:read(tonumber(size))
    requests[#requests + 1] = id == "-" and { message } or split(message, id)
  end
  file:close() -- wrk's event loop has room for only a few descriptors beyond its connections
  prefix = arguments[2]
end

function request()
  local pieces = requests[sent % #requests + 1]
  sent = sent + 1
  if #pieces == 1 then return pieces[1] end
  return table.concat(pieces, string.format("%s%016x", prefix, sent))
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"rate": %f, "errors": %d, "p50_ms": %f, "p99_ms": %f}',
    (summary.requests - errors.status) / (summary.duration / 1e6),
    errors.status + errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
