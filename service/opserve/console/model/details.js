// The tab with a version's signature, findings, contents and settings.

import { card, facts, h } from "../lib/dom.js";
import { bytes, count, number } from "../lib/format.js";
import { problemList } from "../lib/problems.js";
import { signatureTable } from "./summary.js";

const LONGEST_SETTING = 200;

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
  const { worker, problems, settings } = model;
  const about = facts([
    ["From", model.source === "folder" ? "A model folder" : "An upload"],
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
    ),
    card("Settings", facts(Object.entries(settings).map(([name, value]) => [name, settingView(value)]))),
  );
}
