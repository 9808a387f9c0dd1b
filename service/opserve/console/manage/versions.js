// The tab with a model's versions, what can be done to them, and its history.

import { getJson, modelPath, request } from "../lib/api.js";
import { actionSlot, confirmed } from "../lib/actions.js";
import { badge, card, h, note, show, table } from "../lib/dom.js";
import { clipped, count, moment } from "../lib/format.js";
import { errorBox } from "../lib/problems.js";
import { modelLink } from "../model/summary.js";
import { makeDefault } from "./changes.js";
import { optimizeCard } from "./optimize.js";

const MOST_EVENTS = 200;

function historyTable(events) {
  const changes = (event) =>
    Object.entries(event.changes ?? {}).map(([key, value]) => `${key} = ${clipped(JSON.stringify(value))}`);
  const row = (event) => [
    moment(event.time),
    event.caller ?? "",
    `${event.action}${event.version === null ? "" : ` version ${event.version}`}`,
    [event.note, ...changes(event)].filter(Boolean).join("; "),
  ];
  return events.length
    ? table(["Time", "By", "Action", "Details"], events.map(row))
    : note("Nothing has been changed.");
}

/** The latest earlier default that still exists, and that was not itself rolled back. */
function earlierDefault({ versions, default_version: current, source }, events) {
  let defaults = [];
  for (const version of events.map((event) => event.changes?.default_version).reverse())
    if (version != null)
      defaults = defaults.includes(version)
        ? defaults.slice(defaults.indexOf(version))
        : [version, ...defaults];
  const lower = source === "folder" ? versions.toReversed().filter((version) => version < current) : [];
  return [...defaults, ...lower].find((version) => version !== current && versions.includes(version));
}

async function deleteModel({ name, versions, default_version: current }, version) {
  const isAll = version === undefined || versions.length === 1;
  const question = isAll
    ? `Delete ${name}, with its ${count(versions.length, "version")} and settings?`
    : `Delete version ${version} of ${name}?`;
  const details = [
    note("This cannot be undone."),
    isAll
      ? note("Its callers will get 404.")
      : version === current &&
        note("It is the default, so the default before it takes over, or else the highest version."),
  ];
  if (await confirmed(question, details, "Delete")) await request("DELETE", modelPath(name, version));
}

export function versionsTab(first, { signal, refresh }) {
  const [list, history, failure] = [
    h("div", { class: "stack version-list" }),
    h("div", { class: "scroll" }),
    actionSlot(),
  ];
  const optimizing = optimizeCard(first, refresh);
  const button = (text, label, work) =>
    h("button", { "aria-label": label, onclick: () => failure.run(() => work().then(refresh)) }, text);
  let latest;

  function render(model, events) {
    const { name, default_version: current, settings, source } = model;
    const row = (version) => {
      const upload = events.find((event) => event.action === "upload" && event.version === version);
      return [
        h("a", { href: modelLink(name, version, "details") }, `Version ${version}`),
        h(
          "div",
          { class: "row" },
          version === current && badge("default", "good"),
          settings.shadow?.version === version && badge("shadow"),
          settings.traffic?.[version] > 0 && badge("in the split"),
        ),
        [upload && moment(upload.time), upload?.note && note(upload.note)],
        h(
          "div",
          { class: "row end" },
          version !== current &&
            button("Make default", `Make version ${version} the default`, () =>
              makeDefault(model, version, "Make default"),
            ),
          source === "store" &&
            button("Delete", `Delete version ${version}`, () => deleteModel(model, version)),
        ),
      ];
    };
    const earlier = earlierDefault(model, events);
    const actions = [
      earlier !== undefined &&
        button(`Roll back to version ${earlier}`, null, () => makeDefault(model, earlier, "Roll back")),
      source === "store" && button("Delete the model", null, () => deleteModel(model)),
    ];
    show(
      list,
      table(["Version", "Role", "Uploaded", ""], model.versions.toReversed().map(row)),
      h("div", { class: "row" }, actions),
    );
  }

  async function update(model) {
    latest = model;
    optimizing.update(model);
    const reply = await getJson(`${modelPath(model.name)}/history?limit=${MOST_EVENTS}`, signal).catch(
      (error) => ({ error }),
    );
    if (model !== latest) return;
    render(model, reply.events ?? []);
    show(history, reply.error ? errorBox(reply.error, () => update(latest)) : historyTable(reply.events));
  }

  update(first);
  const left = h("div", { class: "stack" }, card("Versions", list, failure.element), optimizing.element);
  return { element: h("div", { class: "columns" }, left, card("History", history)), update };
}
