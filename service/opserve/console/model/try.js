// The tab that sends one request and shows its reply.

import { modelPath, request } from "../lib/api.js";
import { badge, card, h, note, saveFile, show } from "../lib/dom.js";
import { bytes, duration } from "../lib/format.js";
import { formatJson } from "../lib/json.js";
import { errorBox } from "../lib/problems.js";
import { curlCommand, needsFile, REQUEST_FILE } from "./curl.js";
import { requestEditor } from "./editor.js";
import { signatureTable } from "./summary.js";

const LONGEST_SHOWN = 20_000;

function stageTimes(header) {
  const stages = [...(header ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  return stages.map(([, stage, milliseconds]) => `${stage} ${duration(milliseconds * 1000)}`).join(" · ");
}

async function replyView(reply) {
  const text = formatJson(await reply.response.text());
  return [
    h(
      "div",
      { class: "row", role: "status" },
      badge(String(reply.status), "good"),
      h("span", { class: "muted grow" }, stageTimes(reply.getResponseHeader("server-timing"))),
      h(
        "button",
        { onclick: () => saveFile("reply.json", reply.response) },
        `Save ${bytes(reply.response.size)}`,
      ),
    ),
    h("pre", { class: "reply", tabindex: 0 }, text.slice(0, LONGEST_SHOWN)),
    text.length > LONGEST_SHOWN && note("This is only the start; save the reply to see it all."),
  ];
}

async function copy(element, button) {
  getSelection().selectAllChildren(element);
  // Over plain HTTP from another machine there is no navigator.clipboard.
  await (navigator.clipboard?.writeText(element.textContent) ?? document.execCommand("copy"));
  show(button, "Copied");
}

export function tryTab(model, { signal }) {
  const path = `${modelPath(model.name, model.version)}/infer`;
  const { body, element: editor } = requestEditor(model, signal, send, (error) =>
    show(outcome, errorBox(error)),
  );
  const command = h("pre", { class: "command" });
  const copyButton = h("button", { onclick: () => copy(command, copyButton) });
  const saveButton = h(
    "button",
    { onclick: () => saveFile(REQUEST_FILE, body.value) },
    `Save ${REQUEST_FILE}`,
  );
  const outcome = h("div", { class: "stack" }, note("Nothing has been sent yet."));
  let latest;

  function showCommand() {
    show(command, curlCommand(path, body.value));
    show(copyButton, "Copy");
    saveButton.hidden = !needsFile(body.value);
  }

  async function send() {
    const sent = request("POST", path, { body: body.value, signal })
      .then(replyView)
      .catch((error) => errorBox(error));
    latest = sent;
    outcome.ariaBusy = "true";
    const view = await sent;
    if (sent === latest) show(outcome, view).ariaBusy = null;
  }

  body.addEventListener("input", showCommand);
  showCommand();
  const actions = h(
    "div",
    { class: "row" },
    h("button", { class: "primary", onclick: send }, "Send"),
    note("or Ctrl+Enter"),
  );
  const element = h(
    "div",
    { class: "columns" },
    h(
      "div",
      { class: "stack" },
      card("Request", editor, actions),
      card("Inputs and outputs", signatureTable(model)),
    ),
    h(
      "div",
      { class: "stack" },
      card("Reply", outcome),
      card("With curl", command, h("div", { class: "row" }, copyButton, saveButton)),
    ),
  );
  return { element };
}
