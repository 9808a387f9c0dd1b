// The searchable list of ops, beside the schema of one.

import { getJson } from "../lib/api.js";
import { arrowKeys, badge, facts, h, markCurrent, note, show, table } from "../lib/dom.js";
import { count } from "../lib/format.js";

const opLink = (op) => `#/ops/${encodeURIComponent(op.domain)}/${encodeURIComponent(op.name)}`;

/** Ops that match every word: by whole name first, then by part of the name, then by anything else. */
function search(ops, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const has = (text) => words.every((word) => text.toLowerCase().includes(word));
  const rank = ({ name }) => (name.toLowerCase() === words.join("") ? 0 : has(name) ? 1 : 2);
  return ops
    .filter((op) => has([op.name, op.domain, op.backends, op.doc].join(" ")))
    .sort((a, b) => rank(a) - rank(b));
}

/** ONNX writes its docs in Markdown. Code is set apart, and the rest reads well as it is. */
function docView(text) {
  const inline = (prose) =>
    prose.split(/`([^`\n]+)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));
  const block = (part, at) => (at % 2 ? h("pre", {}, part) : h("p", {}, inline(part.trim())));
  return h("div", { class: "doc" }, (text ?? "").split(/\s*```\w*\n?/).map(block));
}

function fieldTable(title, fields, remark) {
  const row = (field) => [h("code", {}, field.name), field.type, remark(field), docView(field.doc)];
  return (
    fields.length > 0 && [h("h3", {}, title), table(["Name", "Type", "Use", "Meaning"], fields.map(row))]
  );
}

function portRemark({ optional, variadic }) {
  return variadic ? "any number" : optional ? "optional" : "required";
}

function attributeRemark(attribute) {
  if (attribute.required) return "required";
  return attribute.default == null ? "optional" : `default ${JSON.stringify(attribute.default)}`;
}

function opView(op) {
  const types = Object.entries(op.types).map(([name, allowed]) => [name, allowed.join(", ")]);
  return [
    h(
      "div",
      { class: "row" },
      h("h2", {}, op.name),
      badge(op.domain),
      op.backends.map((name) => badge(name, "good")),
    ),
    facts([
      ["Opsets", op.opsets && `${op.opsets.first} to ${op.opsets.last}; this is the form since ${op.since}`],
      ["Providers", op.providers?.join(", ")],
      ["Batching", op.rowwise && "Its rows are independent"],
    ]),
    docView(op.doc),
    fieldTable("Inputs", op.inputs, portRemark),
    fieldTable("Outputs", op.outputs, portRemark),
    fieldTable("Attributes", op.attributes, attributeRemark),
    types.length > 0 && [h("h3", {}, "Types"), facts(types)],
  ];
}

export async function opsPage(domain, name, signal) {
  const { ops } = await getJson("ops", signal);
  const list = arrowKeys(h("nav", { class: "card op-list", "aria-label": "Ops" }), "a");
  const schema = h("section", { class: "card op-schema", "aria-label": "Schema", tabindex: 0 });
  const total = h("span", { class: "muted", role: "status" });
  const query = h("input", {
    type: "search",
    placeholder: "Name, domain or description",
    "aria-label": "Search ops",
  });

  function open(op) {
    markCurrent(list.querySelectorAll("a"), op && opLink(op));
    show(schema, op ? opView(op) : note("No op matches. Custom ops are added with --ops.")).scrollTop = 0;
  }

  function item(op, at) {
    const onclick = (event) => {
      event.preventDefault();
      history.replaceState(null, "", opLink(op));
      open(op);
    };
    return h(
      "a",
      { href: opLink(op), tabindex: at ? -1 : 0, onclick },
      op.name,
      h("span", { class: "muted" }, op.domain),
    );
  }

  function render(preferred) {
    const found = search(ops, query.value);
    show(list, found.map(item));
    show(total, count(found.length, "op"));
    open(preferred ?? found[0]);
  }

  query.addEventListener("input", () => render());
  render(ops.find((op) => op.domain === domain && op.name === name));
  requestAnimationFrame(() => list.querySelector("[aria-current]")?.scrollIntoView({ block: "center" }));
  return h(
    "div",
    { class: "page fitted" },
    h("div", { class: "row" }, h("h1", {}, "Ops"), total),
    h("div", { class: "ops-layout" }, h("div", { class: "stack" }, query, list), schema),
  );
}
