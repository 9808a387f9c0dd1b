// One version of a model: its heading, and the tabs under it.

import { getJson, modelPath } from "../lib/api.js";
import { h, markCurrent } from "../lib/dom.js";
import { errorBox } from "../lib/problems.js";
import { detailsTab } from "../model/details.js";
import { batchingVerdict, modelLink, stateBadge } from "../model/summary.js";
import { timingsTab } from "../timings/tab.js";
import { tryTab } from "../model/try.js";

const TABS = new Map([
  ["timings", { title: "Timings", build: timingsTab }],
  ["try", { title: "Try it", build: tryTab }],
  ["details", { title: "Details", build: detailsTab }],
]);

function versionPicker(model, onPick) {
  const label = (version) => `Version ${version}${version === model.default_version ? " (default)" : ""}`;
  const option = (version) =>
    h("option", { value: version, selected: version === model.version }, label(version));
  const attributes = {
    id: "version",
    "aria-label": "Version",
    onchange: (event) => onPick(event.target.value),
  };
  return model.versions.length > 0 && h("select", attributes, model.versions.toReversed().map(option));
}

export async function modelPage(name, version, wantedTab, signal) {
  const model = await getJson(modelPath(name, version), signal);
  const panels = new Map(); // built when first opened, and then kept, with whatever was typed in them
  const page = h("div", { class: "page fitted" });
  const tabs = model.state === "failed" ? ["details"] : [...TABS.keys()];
  const links = tabs.map((tab) => h("a", { href: modelLink(name, version, tab) }, TABS.get(tab).title));
  let current;

  function open(tab) {
    current = tab;
    if (!panels.has(tab)) panels.set(tab, page.appendChild(TABS.get(tab).build(model, signal)));
    for (const [key, panel] of panels) panel.hidden = key !== tab;
    markCurrent(links, modelLink(name, version, tab));
  }

  links.forEach((link, at) => {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      history.replaceState(null, "", link.hash);
      open(tabs[at]);
    });
  });
  const picker = versionPicker(model, (picked) => location.assign(modelLink(name, picked, current)));
  page.append(
    h(
      "div",
      { class: "row" },
      h("h1", {}, model.name),
      picker,
      stateBadge(model.state),
      batchingVerdict(model.batching),
    ),
    h("div", { class: "slot" }, model.error && errorBox(new Error(model.error))),
    h("nav", { class: "tabs", "aria-label": "Views of the model" }, links),
  );
  open(tabs.includes(wantedTab) ? wantedTab : tabs[0]);
  return page;
}
