// The tab that edits a model's settings. The server's own description of them gives the help.

import { getJson } from "../lib/api.js";
import { actionSlot, confirmed } from "../lib/actions.js";
import { card, facts, h, note, show } from "../lib/dom.js";
import { clipped } from "../lib/format.js";
import { changeSettings } from "./changes.js";

const ON_OTHER_TABS = ["default_version", "traffic", "shadow"];

const asText = (value) => (value === null ? "" : typeof value === "string" ? value : JSON.stringify(value));

/** A plain word is a string. */
function asJson(key, text) {
  try {
    JSON.parse(text || "null");
    return text || "null";
  } catch (error) {
    if (/^[[{"]/.test(text)) throw new Error(`The value of ${key} is not valid JSON: ${error.message}`);
    return JSON.stringify(text);
  }
}

export function settingsTab(model, { signal, refresh }) {
  const keys = Object.keys(model.settings).filter((key) => !ON_OTHER_TABS.includes(key));
  const fields = keys.map((key) => ({
    key,
    input: h("input", { id: `setting-${key}`, spellcheck: "false" }),
    help: note(),
    stored: "",
  }));
  const failure = actionSlot();

  function update({ settings }) {
    for (const field of fields) {
      const isEdited = field.input.value !== field.stored;
      field.stored = asText(settings[field.key]);
      if (!isEdited) field.input.value = field.stored;
    }
  }

  async function save() {
    const edited = fields.filter(({ input, stored }) => input.value.trim() !== stored);
    if (!edited.length) throw new Error("No setting has been edited.");
    const members = edited.map(
      ({ key, input }) => `${JSON.stringify(key)}: ${asJson(key, input.value.trim())}`,
    );
    const changes = edited.map(({ key, input, stored }) => [
      key,
      `${clipped(stored) || "the default"} → ${clipped(input.value) || "the default"}`,
    ]);
    if (!(await confirmed(`Change the settings of ${model.name}?`, facts(changes), "Change"))) return;
    await changeSettings(model.name, `{${members.join(", ")}}`);
    for (const field of edited) field.input.value = field.stored; // so that they follow the server again
    await refresh();
  }

  async function addHelp() {
    const { paths } = await getJson("openapi.json", signal);
    const { properties } =
      paths["/models/{name}/settings"].patch.requestBody.content["application/json"].schema;
    for (const { key, help } of fields) show(help, properties[key]?.description);
  }

  const onsubmit = (event) => {
    event.preventDefault();
    failure.run(save);
  };
  const rows = fields.map(({ key, input, help }) => [
    h("label", { for: input.id }, h("code", {}, key)),
    input,
    help,
  ]);
  const actions = h(
    "div",
    { class: "row" },
    h("button", { class: "primary" }, "Save"),
    note("A value is JSON or a plain word. An empty one restores the default."),
  );
  update(model);
  failure.run(addHelp);
  const form = h(
    "form",
    { class: "stack", onsubmit },
    actions,
    failure.element,
    h("div", { class: "setting-list" }, rows),
  );
  return { element: h("div", {}, card("Settings for all versions", form)), update };
}
