// JSON for people to read and edit.

const TOKEN = /"(?:[^"\\]+|\\.)*"|[[\]{}]|[^\s[\]{}:,"]+/g;

/** Keeps the digits of integers that a double would round, where the browser can. */
export function parseJson(text) {
  const isWide = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) => (isWide(value) ? JSON.rawJSON(source) : value));
}

/**
 * Indents objects, and keeps each row of a tensor on one line. It works on the text, which must be valid,
 * because parsing would turn -0.0 into 0 and sort the keys that look like numbers.
 */
export function formatJson(text) {
  const tokens = text.match(TOKEN);
  let at = 0;

  function next(indent) {
    const opening = tokens[at++];
    if (opening !== "{" && opening !== "[") return opening;
    const [closing, inner, items] = [opening === "{" ? "}" : "]", `${indent}  `, []];
    while (tokens[at] !== closing)
      items.push(opening === "{" ? `${tokens[at++]}: ${next(inner)}` : next(inner));
    at++;
    const isFlat = opening === "[" && !items.some((item) => /^[[{]/.test(item));
    const fitsOneLine =
      !items.length || isFlat || (opening === "[" && items.length === 1 && !items[0].includes("\n"));
    return (
      opening +
      (fitsOneLine ? items.join(", ") : `\n${inner}${items.join(`,\n${inner}`)}\n${indent}`) +
      closing
    );
  }

  return next("");
}
