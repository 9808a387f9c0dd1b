// Makes up a request from a model's inputs, with the sizes that the server's own trial runs use.

const MAX_ELEMENTS = 1_000_000;
const LENGTH = 8;
const IMAGE_SIDE = 64;

function element({ name, datatype }, position) {
  const isMask = /mask/i.test(name);
  if (datatype === "BYTES") return "hello world";
  if (datatype === "BOOL") return isMask;
  if (isMask) return 1;
  if (datatype.includes("INT")) return /type|segment/i.test(name) ? 0 : 1;
  return ((position % 9) + 1) / 10;
}

function tensor(port, [size, ...rest], position = 0) {
  if (size === undefined) return element(port, position);
  return Array.from({ length: size }, (_, at) => tensor(port, rest, at));
}

function value(port, shape) {
  const map = { [port.key_datatype === "BYTES" ? "a" : 0]: element(port, 0) };
  if (port.kind === "map") return map;
  if (port.kind === "sequence_of_maps") return [map];
  return port.kind === "sequence" ? [tensor(port, shape)] : tensor(port, shape);
}

/** One row for each input. Dimensions with the same name get the same size. */
function shapesOf(ports) {
  const named = new Map(ports.map((port) => [port.shape?.[0], 1]));
  return ports.map((port) => {
    const declared = port.shape ?? [-1];
    const free = declared.length === 4 ? IMAGE_SIDE : declared.length < 4 ? LENGTH : 2;
    return declared.map((size, axis) => {
      if (typeof size !== "string") return size >= 0 ? size : axis ? free : 1;
      if (!named.has(size)) named.set(size, free);
      return named.get(size);
    });
  });
}

/** Null if it would be too large for a text box. */
export function sampleRequest(inputs) {
  const ports = inputs.filter((port) => !port.optional);
  const shapes = shapesOf(ports);
  const elements = shapes.map((shape) => shape.reduce((product, size) => product * Math.max(size, 1), 1));
  if (elements.reduce((sum, size) => sum + size, 0) > MAX_ELEMENTS) return null;
  return { inputs: Object.fromEntries(ports.map((port, at) => [port.name, value(port, shapes[at])])) };
}
