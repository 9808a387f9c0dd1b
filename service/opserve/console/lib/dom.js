// Builds elements. Strings always become text, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "vars") setVars(element, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return show(element, children);
}

export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replaces the children. Lists are flattened, and false, null and undefined are left out. */
export function show(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) if (child !== false && child != null) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

/** Sets CSS variables. The page's security policy forbids style attributes. */
export function setVars(element, vars) {
  for (const [name, value] of Object.entries(vars)) element.style.setProperty(`--${name}`, value);
}

export function markCurrent(links, hash) {
  for (const link of links) link.ariaCurrent = link.hash === hash ? "page" : null;
}

export function card(title, ...children) {
  return h("section", { class: "card", "aria-label": title }, h("h2", {}, title), children);
}

export function badge(text, tone = "") {
  return h("span", { class: `badge ${tone}` }, text);
}

/** A message, with what it has in backticks as code. */
export function prose(text) {
  return text.split(/`([^`\n]+)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));
}

export function note(...children) {
  return h("p", { class: "muted" }, children);
}

export function table(headings, rows) {
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      headings.map((heading) => h("th", { scope: "col" }, heading)),
    ),
  );
  return h(
    "table",
    {},
    head,
    h(
      "tbody",
      {},
      rows.map((row) =>
        h(
          "tr",
          {},
          row.map((cell) => h("td", {}, cell)),
        ),
      ),
    ),
  );
}

/** A list of [term, value] pairs, without those that have no value. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return h(
    "dl",
    {},
    known.map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]),
  );
}

/** Makes the `selector` items of a long list one tab stop, with the arrow keys moving among them. */
export function arrowKeys(list, selector) {
  const items = () => [...list.querySelectorAll(selector)];
  list.addEventListener("focusin", ({ target }) => {
    if (target.matches(selector)) for (const item of items()) item.tabIndex = item === target ? 0 : -1;
  });
  list.addEventListener("keydown", (event) => {
    const all = items();
    const at = all.indexOf(event.target);
    const next = all[{ ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: all.length - 1 }[event.key]];
    if (at < 0 || !next) return;
    event.preventDefault();
    next.focus();
  });
  return list;
}

export function saveFile(name, content) {
  const href = URL.createObjectURL(new Blob([content]));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
