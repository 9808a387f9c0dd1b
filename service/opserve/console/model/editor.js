// The request that Try it and Inspect send: JSON to edit, which typed text or a photo can fill in.

import { h, note } from "../lib/dom.js";
import { dropZone } from "../lib/drop.js";
import { formatJson } from "../lib/json.js";
import { sampleRequest } from "./sample.js";

const TYPED = "This is what you last typed for this model.";

const drafts = new Map(); // by model, so that what was typed outlasts a change of tab or version
const editors = new Set();

function firstRequest({ settings, inputs }) {
  if (settings.example) return [settings.example, "This is the model's example setting."];
  const sample = sampleRequest(inputs);
  if (sample) return [sample, "Made up from the model's inputs. The example setting puts real input here."];
  return [
    { inputs: {} },
    "The inputs are too large to make up here; send them from a file or with the Python client.",
  ];
}

const asRow = ({ shape }, value) => (shape ?? [1]).reduce((inner) => [inner], value);

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onerror: () => reject(reader.error) });
    reader.onload = () => resolve(reader.result.slice(reader.result.indexOf(",") + 1));
    reader.readAsDataURL(file);
  });
}

/** The inputs that a person can give without JSON: none unless all that the model needs are strings. */
export function textInputs({ inputs }) {
  const needed = inputs.filter((port) => !port.optional);
  return needed.every((port) => port.datatype === "BYTES" && !port.kind) ? needed : [];
}

function plainFields(model, draft, onChange, onError) {
  const ports = textInputs(model);
  function give(port, value) {
    draft.plain[port.name] = value;
    const inputs = ports.map((each) => [each.name, asRow(each, draft.plain[each.name] ?? "")]);
    onChange(formatJson(JSON.stringify({ inputs: Object.fromEntries(inputs) })));
  }
  return ports.map((port) => {
    if (model.op_counts?.DecodeImage && (ports.length === 1 || /image|photo/i.test(port.name))) {
      const take = ([file]) => base64Of(file).then((text) => give(port, text), onError);
      return dropZone({ title: "Drop a photo, or choose one", accept: "image/*" }, take, onError);
    }
    const oninput = (event) => give(port, event.target.value);
    const field = h(
      "textarea",
      { class: "plain", placeholder: "Plain text", oninput },
      draft.plain[port.name],
    );
    return h("label", { class: "field" }, port.name, field);
  });
}

/** `body` is the text area, which fires `input` for every change. Ctrl+Enter calls `onSend`. */
export function requestEditor(model, signal, onSend, onError) {
  const draft = drafts.get(model.name) ?? drafts.set(model.name, { plain: {} }).get(model.name);
  const [first, origin] = firstRequest(model);
  const attributes = { "aria-label": "Request body", spellcheck: "false", wrap: "off" };
  const body = h("textarea", attributes, draft.text ?? formatJson(JSON.stringify(first)));
  const about = note(draft.text === undefined ? origin : TYPED);
  const editor = { name: model.name, body };
  editors.add(editor);
  signal.addEventListener("abort", () => editors.delete(editor));

  function change(text) {
    draft.text = text;
    about.textContent = TYPED;
    for (const other of editors) {
      if (other.name !== model.name || other.body.value === text) continue;
      other.body.value = text;
      other.body.dispatchEvent(new Event("input"));
    }
  }

  body.addEventListener("input", () => change(body.value));
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && onSend();
  return {
    body,
    element: h("div", { class: "stack", onkeydown }, plainFields(model, draft, change, onError), about, body),
  };
}
