// One version of a model: its heading, and the tabs under it. It follows the server, and says what changed.

import { modelPath } from "../lib/api.js";
import { h, markCurrent, show } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { errorBox } from "../lib/problems.js";
import { rolloutTab } from "../manage/rollout.js";
import { settingsTab } from "../manage/settings.js";
import { versionsTab } from "../manage/versions.js";
import { detailsTab } from "../model/details.js";
import { inspectTab } from "../model/inspect.js";
import { batchingVerdict, modelLink, stateBadge } from "../model/summary.js";
import { tryTab } from "../model/try.js";
import { timingsTab } from "../timings/tab.js";

// `build` gives an element, and an `update` if it follows the model. The others are built again for a new version.
const TABS = new Map([
  ["timings", { title: "Timings", build: timingsTab, needsRuns: true }],
  ["try", { title: "Try it", build: tryTab, needsRuns: true }],
  ["inspect", { title: "Inspect", build: inspectTab, needsRuns: true }],
  ["details", { title: "Details", build: detailsTab }],
  ["versions", { title: "Versions", build: versionsTab }],
  ["rollout", { title: "Rollout", build: rolloutTab }],
  ["settings", { title: "Settings", build: settingsTab }],
]);

const isSameVersion = (a, b) => ["version", "sha256", "created"].every((key) => a[key] === b[key]);

function news(before, now) {
  const added = now.versions.filter((version) => !before.versions.includes(version));
  const gone = before.versions.filter((version) => !now.versions.includes(version));
  const differs = (key) => JSON.stringify(now.settings[key]) !== JSON.stringify(before.settings[key]);
  const settings = Object.keys(now.settings).filter((key) => key !== "default_version" && differs(key));
  return [
    ...gone.map((version) => `Version ${version} was deleted.`),
    ...added.map((version) => `Version ${version} was added.`),
    differs("default_version") &&
      now.default_version !== null &&
      `Version ${now.default_version} is now the default.`,
    before.version === now.version && !isSameVersion(before, now) && `Version ${now.version} has new files.`,
    settings.length > 0 && `Settings changed: ${settings.join(", ")}.`,
  ].filter(Boolean);
}

class ModelPage {
  #model = null;
  #failure = null;
  #panels = new Map(); // built when first opened, and then kept, with whatever was typed in them
  #ofVersion = new AbortController();
  #picker = h("select", { id: "version", "aria-label": "Version", hidden: true });
  #summary = h("div", { class: "row summary" });
  #fault = h("div", { class: "slot" });
  #news = h("div", { class: "slot news", role: "status" });
  #tabs = h("nav", { class: "tabs", "aria-label": "Views of the model", hidden: true });

  constructor(name, query, tab, signal) {
    Object.assign(this, { name, version: query.get("version"), node: query.get("node"), tab, signal });
    const onError = (error) => this.#fail(error);
    this.feed = live(modelPath(name, this.version), signal, (model) => this.#update(model), { onError });
    this.#picker.onchange = () => location.assign(modelLink(name, this.#picker.value, this.tab));
    const link = ([key, { title }]) => {
      const onclick = (event) => {
        event.preventDefault();
        history.replaceState(null, "", event.target.hash);
        show(this.#news);
        this.#open(key);
      };
      return h("a", { href: modelLink(name, this.version, key), "data-tab": key, onclick }, title);
    };
    const heading = h("div", { class: "row" }, h("h1", {}, name), this.#picker, this.#summary);
    show(this.#tabs, [...TABS].map(link));
    this.element = h(
      "div",
      { class: "page fitted" },
      heading,
      this.feed.errors,
      this.#fault,
      this.#news,
      this.#tabs,
    );
  }

  #update(model) {
    const [before, failure] = [this.#model, this.#failure];
    [this.#model, this.#failure] = [model, null];
    if (before) this.#tell(failure, news(before, model));
    if (before && (failure || !isSameVersion(before, model))) this.#dropPanels((panel) => !panel.update);
    for (const panel of this.#panels.values()) panel.update?.(model);
    this.#showHeading(model);
    const isOffered = (tab) => TABS.has(tab) && !(TABS.get(tab).needsRuns && model.state === "failed");
    for (const link of this.#tabs.children) link.hidden = !isOffered(link.dataset.tab);
    this.#tabs.hidden = false;
    this.#open([this.tab, ...TABS.keys()].find(isOffered));
  }

  #tell(failure, changes) {
    const recovery =
      failure && (failure.status === 404 ? "The model is there again." : "The server answers again.");
    const text = [recovery, ...changes].filter(Boolean).join(" ");
    if (text) show(this.#news, h("p", { class: "notice" }, `${new Date().toLocaleTimeString()}: ${text}`));
  }

  #fail(error) {
    if (this.#failure?.status !== 404) this.#failure = error;
    show(this.#news);
    for (const panel of this.#panels.values()) panel.element.classList.add("stale");
    if (error.status !== 404) return error;
    this.#dropPanels(() => true);
    this.#tabs.hidden = this.#picker.hidden = true;
    const isVersion = error.code === "unknown_version";
    const back = h(
      "a",
      { href: isVersion ? modelLink(this.name) : "#/models" },
      isVersion ? "The default version" : "Back to the list",
    );
    show(this.#summary, back);
    if (this.#model)
      return new Error(`${isVersion ? `Version ${this.version} of ` : ""}${this.name} has been deleted.`);
    return isVersion ? error : new Error(`There is no model '${this.name}'.`);
  }

  #dropPanels(isDropped) {
    this.#ofVersion.abort();
    this.#ofVersion = new AbortController();
    for (const [tab, panel] of this.#panels) {
      if (!isDropped(panel)) continue;
      panel.element.remove();
      this.#panels.delete(tab);
    }
  }

  #showHeading(model) {
    const option = (version) => {
      const label = `Version ${version}${version === model.default_version ? " (default)" : ""}`;
      return h("option", { value: version, selected: version === model.version }, label);
    };
    show(this.#picker, model.versions.toReversed().map(option)).hidden = !model.versions.length;
    show(this.#summary, stateBadge(model.state), batchingVerdict(model.batching, model));
    show(this.#fault, model.error && errorBox(new Error(model.error)));
  }

  #open(tab) {
    this.tab = tab;
    if (!this.#panels.has(tab)) {
      const { build, needsRuns } = TABS.get(tab);
      const signal = needsRuns ? AbortSignal.any([this.signal, this.#ofVersion.signal]) : this.signal;
      const panel = build(this.#model, { signal, node: this.node, refresh: this.feed.refresh });
      this.#panels.set(tab, panel);
      this.element.append(panel.element);
    }
    for (const [key, { element }] of this.#panels) {
      element.hidden = key !== tab;
      element.classList.toggle("stale", Boolean(this.#failure));
    }
    markCurrent(this.#tabs.children, modelLink(this.name, this.version, tab));
  }
}

export async function modelPage(name, query, tab, signal) {
  const page = new ModelPage(name, query, tab, signal);
  await page.feed.first;
  return page.element;
}
