// The form that validates or uploads a model or a spec.

import { card, h, note, show } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { errorBox, problemList } from "../lib/problems.js";
import { packFiles, upload, validate } from "../model/submission.js";
import { batchingVerdict, modelLink, signatureTable } from "../model/summary.js";

const NAME_PATTERN = String.raw`[A-Za-z0-9][A-Za-z0-9._\-]{0,127}`;
const NAME_RULE =
  "Up to 128 letters, digits, dots, hyphens and underscores, starting with a letter or a digit";

function dropZone(onFiles, onError) {
  const picker = h("input", { type: "file", multiple: true, class: "unseen" });
  const chosen = h("strong", {}, "Drop a model or a spec, or choose one");
  const zone = h(
    "label",
    { class: "drop" },
    picker,
    chosen,
    note("An .onnx file with any external data, or a .json spec"),
  );

  function take(files) {
    if (!files.length) return;
    show(
      chosen,
      files.map((file) => h("div", {}, `${file.name} (${bytes(file.size)})`)),
    );
    onFiles(files);
  }

  picker.addEventListener("change", () => {
    take([...picker.files]);
    picker.value = ""; // so that the same file can be chosen again once it is mended
  });
  zone.addEventListener("dragover", () => zone.classList.add("over"));
  zone.addEventListener("dragleave", () => zone.classList.remove("over"));
  zone.addEventListener("drop", ({ dataTransfer }) => {
    zone.classList.remove("over");
    const hasFolder = [...dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory);
    if (hasFolder) onError(new Error("That is a folder; drop the files in it, or use `opserve upload`."));
    else take([...dataTransfer.files]);
  });
  return zone;
}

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
  return reportView([created ? "Stored as " : "Already stored as ", link, `, which is ${role}.`], model);
}

export function uploadForm(onUploaded) {
  let files = [];
  const name = h("input", { required: true, pattern: NAME_PATTERN, title: NAME_RULE, spellcheck: "false" });
  const activate = h("input", { type: "checkbox", checked: true });
  const outcome = h("div", { class: "slot stack", role: "status", tabindex: -1 });
  const controls = h("fieldset", { class: "stack" });
  const fail = (error) => show(outcome, errorBox(error));

  function choose(chosen) {
    files = chosen;
    show(outcome);
    try {
      // A name that was typed stays; one that came from a file gives way.
      name.defaultValue = packFiles(files).suggestedName;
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
      if (cancellation.signal.aborted)
        show(outcome, note("Cancelled. An upload that had arrived whole may still be stored."));
      else fail(error);
    }
    controls.disabled = false;
  }

  async function validateIt(pack, options) {
    return reportView("It is valid. Nothing was stored.", await validate(pack, options));
  }

  async function uploadIt(pack, options) {
    const result = await upload(pack, name.value, activate.checked, options);
    onUploaded();
    return uploadedView(result);
  }

  function submit(event) {
    event.preventDefault();
    attempt(uploadIt);
  }

  show(
    controls,
    dropZone(choose, fail),
    h("label", { class: "field" }, "Name", name),
    h("label", { class: "row" }, activate, "Make it the default version"),
    h(
      "div",
      { class: "row" },
      h("button", { type: "button", onclick: () => attempt(validateIt) }, "Validate"),
      h("button", { class: "primary" }, "Upload"),
    ),
  );
  return card("Add a model", h("form", { onsubmit: submit }, controls), outcome);
}
