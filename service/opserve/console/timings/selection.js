// What is selected, and its figures.
//
// The graph's boxes are the uploaded nodes. The table's rows are the nodes that the runtime ran, each of
// which stands for the uploaded ones in its `sources`. A selection has `rows`, and one `box` or a `title`.

import { badge, facts, h, note } from "../lib/dom.js";
import { bytes, count, duration, percent, shape } from "../lib/format.js";

export function boxSelection({ nodes }, box) {
  return { box, rows: box.kind === "op" ? nodes.filter((node) => node.sources.includes(box.name)) : [] };
}

/** A row of the op types has no `name`, and one of the groups has no `op` either. */
export function rowSelection({ nodes }, { name, op, group }) {
  if (name !== undefined) return { rows: nodes.filter((node) => node.name === name) };
  if (op !== undefined) return { title: op, rows: nodes.filter((node) => node.op === op) };
  return { title: group || "(no prefix)", rows: nodes.filter((node) => node.group === group) };
}

const heading = (name, label) => h("div", { class: "row" }, h("h2", {}, name), badge(label));
const shapes = (list) => list.map(shape).join(" ");

function timeOf(rows) {
  const sum = (key) => rows.reduce((total, row) => total + row[key], 0);
  return `${duration(sum("run_us"))} a run, ${percent(sum("share"))} of the time in nodes`;
}

function rowView(row) {
  const isPlain = row.sources.length === 1 && row.sources[0] === row.name;
  return [
    heading(row.name, row.op),
    facts([
      ["Time", `${timeOf([row])}, on ${row.provider}`],
      ["Shapes", `${shapes(row.input_shapes)} → ${shapes(row.output_shapes)} (${bytes(row.output_bytes)})`],
      ["Inside", row.parent],
      ["Replaces", !isPlain && row.sources.join(", ")],
    ]),
  ];
}

export function selectionView({ rows = [], box, title } = {}) {
  if (title) return [heading(title, count(rows.length, "node")), facts([["Time", timeOf(rows)]])];
  if (rows.length) return rows.map(rowView);
  if (!box)
    return note("Choose a node in the graph or in the table to see its shapes, and what was fused into it.");
  const why = "It has no timings: the runtime has optimised it away, or it was not part of any sampled run.";
  return [heading(box.name, box.op ?? box.kind), box.kind === "op" && note(why)];
}
