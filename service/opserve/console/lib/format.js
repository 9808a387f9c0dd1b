// Numbers and shapes, as people read them.

const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;

function scaled(value, units) {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), units.length - 1);
  return `${rounded(value / 1000 ** power)} ${units[power]}`;
}

export const duration = (microseconds) => scaled(microseconds, ["µs", "ms", "s"]);
export const bytes = (size) => scaled(size, ["B", "kB", "MB", "GB"]);
export const number = new Intl.NumberFormat("en").format;
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(share * 100).toFixed(1)}%`);
export const shape = (sizes) =>
  sizes ? `[${sizes.map((size) => (size === -1 ? "?" : size)).join(", ")}]` : "any";

/** Exporters name nodes like paths, so the end says the most. */
export function tail(text, length) {
  return text.length > length ? `…${text.slice(1 - length)}` : text;
}

export const clipped = (text, length = 200) => (text.length > length ? `${text.slice(0, length)}…` : text);
export const moment = (time) => new Date(time).toLocaleString();

/** Any number to four digits, and nothing for null. An integer that is too wide for a double comes raw. */
export function figure(value) {
  if (value === null) return "";
  const near = Number(Number(value.rawJSON ?? value).toPrecision(4));
  return near && (Math.abs(near) < 1e-3 || Math.abs(near) >= 1e6) ? near.toExponential() : String(near);
}
