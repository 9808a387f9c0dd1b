// The tab with a version's signature, findings, contents and settings.

import { card, facts, h } from "../lib/dom.js";
import { bytes, count, number } from "../lib/format.js";
import { problemList } from "../lib/problems.js";
import { signatureTable } from "./summary.js";

const LONGEST_SETTING = 200;
const HASH_DIGITS = 12;

function settingView(value) {
  if (value === null) return h("span", { class: "muted" }, "not set");
  const text = JSON.stringify(value);
  return h("code", {}, text.length > LONGEST_SETTING ? `${text.slice(0, LONGEST_SETTING)}…` : text);
}

function tally(counts = {}) {
  return Object.entries(counts)
    .map(([name, value]) => `${name} ${number(value)}`)
    .join(", ");
}

export function detailsTab(model) {
  const { worker, settings } = model;
  const problems = [...model.problems.filter((problem) => problem.severity === "error"), ...model.warnings];
  const metadata = Object.entries(model.metadata);
  const about = facts([
    ["From", model.source === "folder" ? "A model folder" : "An upload"],
    ["Created", model.created && new Date(model.created).toLocaleString()],
    ["Note", model.note],
    ["SHA-256", model.sha256 && h("code", { title: model.sha256 }, model.sha256.slice(0, HASH_DIGITS))],
    ["Exported by", model.producer],
    ["Your ops", model.custom_ops.map((op) => `${op.name} (${op.file} ${op.sha256.slice(0, HASH_DIGITS)})`).join(", ")],
    ["Size", model.size_bytes && bytes(model.size_bytes)],
    ["Files", model.files?.join(", ")],
    ["Opsets", tally(model.opsets)],
    ["Nodes", tally(model.op_counts)],
    [
      "Worker",
      worker && `Up to ${count(worker.instances, "run")} at once, and ${count(worker.threads, "thread")} a run`,
    ],
    ["Padding mask", model.batching.padding_mask],
  ]);
  return h(
    "div",
    { class: "columns" },
    h(
      "div",
      { class: "stack" },
      problems.length > 0 && card("Problems", problemList(problems)),
      card("Inputs and outputs", signatureTable(model)),
      card("About", about),
      metadata.length > 0 && card("Metadata", facts(metadata.map(([key, value]) => [key, settingView(value)]))),
    ),
    card("Settings", facts(Object.entries(settings).map(([name, value]) => [name, settingView(value)]))),
  );
}
