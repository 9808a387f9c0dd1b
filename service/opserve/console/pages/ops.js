// The searchable list of ops, beside the schema of one.

import { getJson } from "../lib/api.js";
import { arrowKeys, badge, facts, h, markCurrent, note, show, table } from "../lib/dom.js";
import { count } from "../lib/format.js";

const opLink = (op) => `#/ops/${encodeURIComponent(op.domain)}/${encodeURIComponent(op.name)}`;

const withoutEnding = (word) => word.replace(/(?<=...)(s|ing)$/, "");

/** In lower case, with names such as AddVectors or add_vectors taken apart, and without endings. */
function stems(text) {
  const words =
    text
      .replace(/([a-z\d])([A-Z])/g, "$1 $2")
      .toLowerCase()
      .match(/[\p{L}\d]+/gu) ?? [];
  return words.map(withoutEnding);
}

/** Ops that match every word, or that are named by most of them. The closest names come first. */
function search(ops, query) {
  const words = stems(query);
  const terms = query.toLowerCase().split(/\s+/).map(withoutEnding);
  const scored = ops.map((op) => {
    const [name, text] = [
      stems(op.name).join(""),
      [op.name, op.domain, op.backends, op.doc].join(" ").toLowerCase(),
    ];
    const inName = words.filter((word) => name.includes(word));
    const hasAll = terms.every((term) => text.includes(term) || name.includes(term));
    const covered = inName.join("").length / name.length;
    return {
      op,
      isFound: hasAll || (covered === 1 && inName.length > words.length / 2),
      score: inName.length + Math.min(covered, 1),
    };
  });
  return scored
    .filter(({ isFound }) => isFound)
    .sort((a, b) => b.score - a.score)
    .map(({ op }) => op);
}

/** The server has parsed its Markdown into a tree, of strings and of lists that start with a tag. */
function docView({ doc_tree: trees }) {
  const build = (tree) => (typeof tree === "string" ? tree : h(tree[0], {}, tree.slice(1).map(build)));
  return h("div", { class: "doc" }, trees.map(build));
}

function fieldTable(title, fields, remark) {
  const row = (field) => [
    h("code", {}, field.name),
    field.type,
    remark(field),
    [docView(field), field.values && note(`One of ${field.values.join(", ")}.`)],
  ];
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
    docView(op),
    fieldTable("Inputs", op.inputs, portRemark),
    fieldTable("Outputs", op.outputs, portRemark),
    fieldTable("Attributes", op.attributes, attributeRemark),
    types.length > 0 && [h("h3", {}, "Types"), facts(types)],
  ];
}

export async function opsPage(domain, name, signal) {
  const { ops } = await getJson("ops?trees=true", signal);
  const list = arrowKeys(h("nav", { class: "card op-list", "aria-label": "Ops" }), "a");
  const schema = h("section", { class: "card op-schema", "aria-label": "Schema", tabindex: 0 });
  const total = h("span", { class: "muted", role: "status" });
  const query = h("input", {
    type: "search",
    placeholder: "Name, domain or description",
    "aria-label": "Search ops",
  });

  function open(op, absence = "No op matches. Custom ops are added with --ops.") {
    markCurrent(list.querySelectorAll("a"), op && opLink(op));
    show(schema, op ? opView(op) : note(absence)).scrollTop = 0;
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

  function render() {
    const found = search(ops, query.value);
    show(list, found.map(item)).scrollTop = 0;
    show(total, count(found.length, "op"));
    return found[0];
  }

  query.addEventListener("input", () => {
    const best = render();
    history.replaceState(null, "", best ? opLink(best) : "#/ops");
    open(best);
  });
  const first = render();
  const asked = ops.find((op) => (name ? op.domain === domain && op.name === name : op.name === domain));
  open(domain ? asked : first, `This server has no op ${[domain, name].filter(Boolean).join(" ")}.`);
  requestAnimationFrame(() => list.querySelector("[aria-current]")?.scrollIntoView({ block: "center" }));
  return h(
    "div",
    { class: "page fitted" },
    h("div", { class: "row" }, h("h1", {}, "Ops"), total),
    h("div", { class: "ops-layout" }, h("div", { class: "stack" }, query, list), schema),
  );
}
