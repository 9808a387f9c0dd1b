// The form that validates or uploads a model or a spec.

import { getJson, modelPath } from "../lib/api.js";
import { confirmed, outlasting } from "../lib/actions.js";
import { card, h, note, show } from "../lib/dom.js";
import { dropZone } from "../lib/drop.js";
import { bytes } from "../lib/format.js";
import { errorBox, problemList } from "../lib/problems.js";
import { changeSettings } from "../manage/changes.js";
import { packFiles, upload, validate } from "../model/submission.js";
import { batchingVerdict, modelLink, signatureTable } from "../model/summary.js";

const NAME_PATTERN = String.raw`[A-Za-z0-9][A-Za-z0-9._\-]{0,127}`;
const NAME_RULE =
  "Up to 128 letters, digits, dots, hyphens and underscores, starting with a letter or a digit";
const ZONE = {
  title: "Drop a model or a spec, or choose one",
  hint: "An .onnx file with any external data, or a .json spec",
  multiple: true,
};

let form; // one for all visits, so that an upload and its outcome are still there after another page
let onUploaded;

function progressView(cancel) {
  const bar = h("progress", { class: "grow", "aria-label": "Progress" });
  const text = note("Starting…");
  function onProgress(sent, total) {
    if (sent < total) bar.value = sent / total;
    else bar.removeAttribute("value");
    show(
      text,
      sent < total ? `Sent ${bytes(sent)} of ${bytes(total)}` : "The server is loading and trying it…",
    );
  }
  const button = h("button", { type: "button", onclick: cancel }, "Cancel");
  return { onProgress, element: h("div", {}, h("div", { class: "row" }, bar, button), text) };
}

function reportView(heading, report) {
  return [
    h("div", { class: "notice good" }, h("p", {}, heading)),
    problemList(report.problems),
    batchingVerdict(report.batching),
    signatureTable(report),
  ];
}

function uploadedView({ created, model }) {
  const link = h(
    "a",
    { href: modelLink(model.name, model.version) },
    `${model.name}, version ${model.version}`,
  );
  const role = model.version === model.default_version ? "the default" : "not the default";
  const split = model.settings.traffic && " Requests still follow the split of traffic.";
  return reportView(
    [created ? "Stored as " : "Already stored as ", link, `, which is ${role}.`, split],
    model,
  );
}

/** The model whose default version an upload to this name would replace, if any. */
async function liveModel(name, signal) {
  const model = await getJson(modelPath(name), signal).catch((error) => {
    if (error.status !== 404) throw error;
  });
  return model?.source === "store" && !model.settings.pinned ? model : null;
}

/** Makes a stored version the default. What its callers could feel, such as other inputs, is shown first. */
async function takeOver(model) {
  const { name, version, problems } = model;
  if (version === model.default_version) return;
  const question = `Version ${version} of ${name} has warnings. Make it the default anyway?`;
  if (problems.length && !(await confirmed(question, problemList(problems), "Make default"))) return;
  await changeSettings(name, { default_version: version });
  model.default_version = version;
}

function buildForm() {
  let files = [];
  let isNameTyped = false;
  const name = h("input", { required: true, pattern: NAME_PATTERN, title: NAME_RULE, spellcheck: "false" });
  const activate = h("input", { type: "checkbox", checked: true });
  const outcome = h("div", { class: "slot stack", role: "status", tabindex: -1 });
  const controls = h("fieldset", { class: "stack" });
  const fail = (error) => show(outcome, errorBox(error));

  function choose(chosen) {
    files = chosen;
    show(outcome);
    try {
      const { suggestedName } = packFiles(files);
      if (!isNameTyped) name.value = suggestedName;
    } catch (error) {
      fail(error);
    }
  }

  async function attempt(work) {
    const cancellation = new AbortController();
    const { element, onProgress } = progressView(() => cancellation.abort());
    show(outcome, element).focus();
    controls.disabled = true;
    try {
      show(outcome, await work(packFiles(files), { signal: cancellation.signal, onProgress }));
    } catch (error) {
      if (cancellation.signal.aborted) show(outcome, note("Cancelled."));
      else fail(error);
    }
    controls.disabled = false;
  }

  async function validateIt(pack, options) {
    return reportView("It is valid. Nothing was stored.", await validate(pack, name.value, options));
  }

  async function uploadIt(pack, options) {
    const replaced = activate.checked && (await liveModel(name.value, options.signal));
    const question = `Replace version ${replaced?.version} as the default of ${name.value}?`;
    if (
      replaced &&
      !(await confirmed(
        question,
        [note("That version is kept. Its callers use these:"), signatureTable(replaced)],
        "Replace",
      ))
    )
      return note("Nothing was uploaded.");
    const result = await upload(pack, name.value, { activate: activate.checked && !replaced }, options);
    if (replaced) await takeOver(result.model);
    isNameTyped = false;
    onUploaded();
    return uploadedView(result);
  }

  const start = (title, work) => outlasting(title, outcome, () => attempt(work));

  function submit(event) {
    event.preventDefault();
    start(`Uploading ${name.value}`, uploadIt);
  }

  name.addEventListener("input", () => (isNameTyped = name.value !== ""));
  show(
    controls,
    dropZone(ZONE, choose, fail),
    h("label", { class: "field" }, "Name", name),
    h("label", { class: "row" }, activate, "Make it the default version"),
    h(
      "div",
      { class: "row" },
      h("button", { type: "button", onclick: () => start("Validating", validateIt) }, "Validate"),
      h("button", { class: "primary" }, "Upload"),
    ),
  );
  return card("Add a model", h("form", { onsubmit: submit }, controls), outcome);
}

export function uploadForm(refresh) {
  onUploaded = refresh;
  return (form ??= buildForm());
}
