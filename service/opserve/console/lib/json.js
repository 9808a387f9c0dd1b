// JSON for people to read and edit.

/** Keeps the digits of integers that a double would round, where the browser can. */
export function parseJson(text) {
  const isWide = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) => (isWide(value) ? JSON.rawJSON(source) : value));
}

const isNested = (value) => typeof value === "object" && value !== null && !JSON.isRawJSON?.(value);

/** Indents objects, and keeps each row of a tensor on one line. */
export function formatJson(value, indent = "") {
  if (!isNested(value)) return JSON.stringify(value);
  const inner = `${indent}  `;
  const lines = (items) => `\n${inner}${items.join(`,\n${inner}`)}\n${indent}`;
  if (!Array.isArray(value)) {
    const members = Object.entries(value).map(
      ([key, item]) => `${JSON.stringify(key)}: ${formatJson(item, inner)}`,
    );
    return members.length ? `{${lines(members)}}` : "{}";
  }
  if (value.length > 1 && value.some(isNested))
    return `[${lines(value.map((item) => formatJson(item, inner)))}]`;
  return `[${value.map((item) => formatJson(item, indent)).join(", ")}]`;
}
