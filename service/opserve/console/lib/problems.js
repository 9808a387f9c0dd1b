// Errors, and a model's or a spec's problems.

import { badge, h, prose } from "./dom.js";

export function problemList(problems) {
  const item = ({ severity, message, node, op, path }) => {
    const places = Object.entries({ node, op, at: path }).filter(([, value]) => value);
    const where = places.map(([label, value]) => h("span", {}, `${label} `, h("code", {}, value)));
    return h(
      "li",
      {},
      badge(severity, severity === "error" ? "bad" : "warn"),
      h("div", {}, prose(message), where.length > 0 && h("div", { class: "row muted" }, where)),
    );
  };
  return problems.length > 0 && h("ul", { class: "problems" }, problems.map(item));
}

export function errorBox(error, retry) {
  return h(
    "div",
    { class: "notice bad", role: "alert" },
    problemList(error.problems ?? []) || h("p", {}, prose(error.message)),
    retry && h("button", { onclick: retry }, "Try again"),
  );
}
