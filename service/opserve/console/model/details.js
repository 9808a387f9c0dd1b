// The tab with a version's signature, findings and contents.

import { card, facts, h, show } from "../lib/dom.js";
import { bytes, clipped, count, moment, number } from "../lib/format.js";
import { problemList } from "../lib/problems.js";
import { optimizationView } from "../manage/optimize.js";
import { signatureTable } from "./summary.js";

const HASH_DIGITS = 12;

function tally(counts = {}) {
  return Object.entries(counts)
    .map(([name, value]) => `${name} ${number(value)}`)
    .join(", ");
}

function detailsView(model) {
  const { worker, derived_from: original } = model;
  const problems = [...model.problems.filter((problem) => problem.severity === "error"), ...model.warnings];
  const metadata = Object.entries(model.metadata);
  const about = facts([
    ["From", model.source === "folder" ? "A model folder" : "An upload"],
    ["Created", model.created && moment(model.created)],
    ["Pulled from", model.origin?.repository],
    ["Derived from", original && `${original.name}, version ${original.version}`],
    ["Note", model.note],
    ["SHA-256", model.sha256 && h("code", { title: model.sha256 }, model.sha256.slice(0, HASH_DIGITS))],
    ["Exported by", model.producer],
    [
      "Your ops",
      model.custom_ops.map((op) => `${op.name} (${op.file} ${op.sha256.slice(0, HASH_DIGITS)})`).join(", "),
    ],
    ["Size", model.size_bytes && bytes(model.size_bytes)],
    ["Files", model.files?.join(", ")],
    ["Opsets", tally(model.opsets)],
    ["Nodes", tally(model.op_counts)],
    [
      "Worker",
      worker &&
        `Up to ${count(worker.instances, "run")} at once, and ${count(worker.threads, "thread")} a run`,
    ],
    ["Providers", model.providers?.map(({ name, nodes }) => `${name} (${count(nodes, "node")})`).join(", ")],
    ["Padding mask", model.batching.padding_mask],
  ]);
  const left = [
    problems.length > 0 && card("Problems", problemList(problems)),
    card("Inputs and outputs", signatureTable(model)),
    model.optimization && card("Optimisation", optimizationView(model.optimization)),
  ];
  const entries = metadata.map(([key, value]) => [key, h("code", {}, clipped(JSON.stringify(value)))]);
  const right = [card("About", about), entries.length > 0 && card("Metadata", facts(entries))];
  return [left, right].map((cards) => h("div", { class: "stack" }, cards));
}

export function detailsTab(model) {
  const element = h("div", { class: "columns" }, detailsView(model));
  return { element, update: (latest) => show(element, detailsView(latest)) };
}
