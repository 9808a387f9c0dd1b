// The parts of a model's description that several pages show.

import { badge, h, note, prose, table } from "../lib/dom.js";
import { shape } from "../lib/format.js";

const STATE_TONES = { ready: "good", loading: "warn", failed: "bad" };

export const stateBadge = (state) => badge(state, STATE_TONES[state]);

/** With a stored `model`, the node that forbids batching gets a link. */
export function batchingVerdict({ enabled, reason, node }, model) {
  const verdict = badge(`batching ${enabled ? "on" : "off"}`, enabled ? "good" : "");
  const href = node && model && `${modelLink(model.name, model.version)}&node=${encodeURIComponent(node)}`;
  const link = href && [" ", h("a", { href }, "Show the node")];
  return h("div", { class: "verdict" }, verdict, h("span", { class: "muted" }, prose(reason), link));
}

export function modelLink(name, version, tab = "timings") {
  return `#/models/${encodeURIComponent(name)}/${tab}${version == null ? "" : `?version=${encodeURIComponent(version)}`}`;
}

export function signatureTable({ inputs, outputs }) {
  const row = (side) => (port) => [
    port.optional ? `optional ${side}` : side,
    h("code", {}, port.name),
    port.kind ? `${port.kind.replaceAll("_", " ")} of ${port.datatype}` : port.datatype,
    h("code", {}, shape(port.shape)),
  ];
  const rows = [...inputs.map(row("input")), ...outputs.map(row("output"))];
  return rows.length
    ? table(["Side", "Name", "Type", "Shape"], rows)
    : note("Not known until the model loads.");
}
