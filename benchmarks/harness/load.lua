-- Arguments: the mean pause before a request in ms, then files that each hold one whole HTTP request.
local requests, pause = {}, 0

-- wrk calls request() and delay() only if they exist once init() has run, and a call costs CPU.
function init(arguments)
  pause = tonumber(arguments[1])
  for i = 2, #arguments do
    local file = assert(io.open(arguments[i], "rb"))
    requests[i - 1] = file:read("*a")
    file:close() -- wrk's event loop has room for only a few descriptors beyond its connections
  end
  if #requests == 1 then
    wrk.format = function() return requests[1] end
  else
    request = function() return requests[math.random(#requests)] end
  end
  if pause > 0 then
    delay = function() return math.random(0, 2 * pause) end
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"rate": %f, "errors": %d, "p50_ms": %f, "p99_ms": %f}',
    (summary.requests - errors.status) / (summary.duration / 1e6),
    errors.status + errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
