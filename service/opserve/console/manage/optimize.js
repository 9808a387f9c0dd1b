// The form that derives a faster version, and the report on one.

import { modelPath, request } from "../lib/api.js";
import { outlasting } from "../lib/actions.js";
import { card, facts, h, note, show, table } from "../lib/dom.js";
import { percent } from "../lib/format.js";
import { errorBox } from "../lib/problems.js";
import { textInputs } from "../model/editor.js";
import { modelLink } from "../model/summary.js";
import { agreementChart } from "./comparison.js";

const outcomes = new Map(); // by model, since the work goes on when the page is left
const times = (ratio) => (ratio == null ? "" : `${ratio.toFixed(2)}×`);

export function optimizationView({ steps = [], speedup, size_ratio: size, outputs = [] }) {
  const tried = steps.filter((step) => step.speedup != null);
  return [
    facts([
      ["Speed-up", speedup && `${times(speedup.one_row)} for one row, ${times(speedup.batch)} for a batch`],
      ["Size", size && `${percent(size)} of the original`],
    ]),
    tried.length > 0 &&
      table(
        ["Step", "Result", "Speed-up"],
        tried.map((step) => [
          step.name,
          step.kept ? "kept" : (step.reason ?? "dropped"),
          times(step.speedup),
        ]),
      ),
    outputs.length > 0 && agreementChart(outputs),
  ];
}

function resultView({ name, version, optimization }) {
  const stored = version !== null && [
    "Stored as ",
    h("a", { href: modelLink(name, version, "details") }, `${name}, version ${version}`),
    ".",
  ];
  const heading = h("p", {}, stored || `Nothing was stored. ${optimization.reason}`);
  return [h("div", { class: `notice ${stored ? "good" : "warn"}` }, heading), optimizationView(optimization)];
}

/** As JSON text, which keeps its numbers as they are. A model for text may have plain lines instead. */
async function examplesIn(file, model) {
  const text = (await file.text()).trim();
  const lines = text.split(/\r\n?|\n/).filter((line) => line.trim());
  const [port, ...others] = textInputs(model);
  if (!port || others.length || /\.(nd)?jsonl?$/i.test(file.name) || text.startsWith("{"))
    return text.startsWith("[") ? text : `[${lines.join(",")}]`;
  const asRow = (line) => (port.shape ?? [1]).reduce((inner) => [inner], line);
  return JSON.stringify(lines.map((line) => ({ inputs: { [port.name]: asRow(line) } })));
}

async function optimize(model, fields, file, place) {
  const cancellation = new AbortController();
  const doing = h("span", { class: "muted grow" }, "Starting");
  show(
    place,
    h(
      "div",
      { class: "row" },
      h("progress", { "aria-label": "Progress" }),
      doing,
      h("button", { onclick: () => cancellation.abort() }, "Cancel"),
    ),
  );
  const lastLine = (text) => JSON.parse(text.split("\n").at(-2) ?? "{}");
  try {
    const body = `{"examples": ${file ? await examplesIn(file, model) : null}, ${JSON.stringify(fields).slice(1)}`;
    const onText = (text) => show(doing, lastLine(text).progress);
    const reply = await request("POST", `${modelPath(model.name, model.version)}/optimize`, {
      body,
      signal: cancellation.signal,
      onText,
    });
    const { status, body: result } = lastLine(await reply.response.text());
    if (!(status < 400))
      throw Object.assign(new Error(result?.error ?? "The server broke off; see its log."), {
        problems: result?.problems,
      });
    show(place, resultView(result));
  } catch (error) {
    show(place, cancellation.signal.aborted ? note("Cancelled.") : errorBox(error));
  }
}

export function optimizeCard(model, onStored) {
  if (!outcomes.has(model.name)) outcomes.set(model.name, h("div", { class: "slot stack", role: "status" }));
  const place = outcomes.get(model.name);
  const precision = h(
    "select",
    {},
    h("option", { value: "exact" }, "Exact: the same answers"),
    h("option", { value: "int8" }, "INT8: faster, and checked on your examples"),
  );
  const examples = h("input", { type: "file" });
  const into = h("input", {
    required: model.source === "folder",
    placeholder: model.source === "folder" ? "" : model.name,
    spellcheck: "false",
  });
  const start = h("button", { class: "primary" });

  async function onsubmit(event) {
    event.preventDefault();
    if (place.querySelector("progress")) return;
    const fields = { precision: precision.value, into: into.value || null };
    await outlasting(`Optimising ${model.name}`, place, () =>
      optimize(model, fields, examples.files[0], place),
    );
    onStored();
  }

  function update(latest) {
    model = latest;
    show(start, `Optimise version ${model.version}`);
  }

  const form = h(
    "form",
    { class: "stack", onsubmit },
    note("The result is a new version. The default stays as it is."),
    h("label", { class: "field" }, "Precision", precision),
    h(
      "label",
      { class: "field" },
      "Examples: a request on each line, or a text for a model that takes text",
      examples,
    ),
    h("label", { class: "field" }, "Store it under the name", into),
    h("div", { class: "row" }, start),
  );
  return { element: card("Make it faster", form, place), update };
}
