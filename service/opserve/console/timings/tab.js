// The tab with a version's graph, stages and timings, and the selection that they share.

import { getJson, modelPath, request } from "../lib/api.js";
import { actionSlot, confirmed } from "../lib/actions.js";
import { h, note, saveFile, show } from "../lib/dom.js";
import { count, duration, number } from "../lib/format.js";
import { live } from "../lib/live.js";
import { errorBox } from "../lib/problems.js";
import { GraphView } from "./graph.js";
import { boxSelection, rowSelection, selectionView } from "./selection.js";
import { sizesChart } from "./sizes.js";
import { stagesChart } from "./stages.js";
import { TimingsTable } from "./table.js";

function headline({ runs, all_runs, run_us, replica, unavailable }) {
  if (unavailable) return unavailable;
  if (!runs && all_runs) return "No run has been sampled yet. Profiling waits for a pause in the requests.";
  if (!runs) return "No run has been sampled yet. Send a request under Try it.";
  return `Nodes take ${duration(run_us)} a run (${number(runs)} of ${count(all_runs, "run")} sampled on ${replica})`;
}

class TimingsTab {
  #timings = { nodes: [], ops: [], groups: [], sizes: [] };
  #graph = null;
  #choose = null; // gives the selection from the latest timings

  #drawing = h("section", { class: "card graph", "aria-label": "Graph" }, note("Drawing the graph…"));
  #selection = h("section", { class: "card selection", "aria-label": "Selection", tabindex: 0 });
  #stages = h("section", { class: "card", "aria-label": "Stages" });
  #sizes = h("section", { class: "card sizes", "aria-label": "Input sizes", tabindex: 0, hidden: true });
  #headline = h("span", { class: "muted grow" });
  #failure = actionSlot();
  #table = new TimingsTable((row) => this.#select((timings) => rowSelection(timings, row)));

  constructor(model, signal, node) {
    this.wantedNode = node;
    this.model = model;
    this.signal = signal;
    this.path = modelPath(model.name, model.version);
    const isLive = h("input", { type: "checkbox", checked: true });
    const isWanted = () => isLive.checked && !this.element.hidden;
    this.feed = live(`${this.path}/timings`, signal, (timings) => this.#update(timings), { isWanted });
    const actions = h(
      "div",
      { class: "row" },
      this.#headline,
      h("label", { class: "row" }, isLive, "Live"),
      h(
        "button",
        { onclick: () => this.#failure.run(() => this.#saveTrace()), title: "Opens in Perfetto" },
        "Save trace",
      ),
      h("button", { onclick: () => this.#failure.run(() => this.#reset()) }, "Reset"),
    );
    this.element = h(
      "div",
      { class: "timings" },
      h("div", { class: "stack" }, this.#drawing, this.#selection),
      h(
        "div",
        { class: "stack" },
        actions,
        this.feed.errors,
        this.#failure.element,
        this.#stages,
        this.#sizes,
        this.#table.element,
      ),
    );
    this.#draw();
  }

  async #draw() {
    try {
      const drawing = await getJson(`${this.path}/graph`, this.signal);
      this.#graph = new GraphView(drawing, (box) => this.#select((timings) => boxSelection(timings, box)));
      show(this.#drawing, this.#graph.element);
      this.#update(this.#timings);
      const wanted = this.#graph.boxes.find((box) => box.kind === "op" && box.name === this.wantedNode);
      if (wanted) this.#select((timings) => boxSelection(timings, wanted));
    } catch (error) {
      show(this.#drawing, errorBox(error, error.status !== 413 && (() => this.#draw())));
    }
  }

  #update(timings) {
    this.#timings = timings;
    show(this.#headline, headline(timings));
    show(this.#stages, stagesChart(timings));
    show(this.#sizes, sizesChart(timings));
    this.#sizes.hidden = timings.sizes.length < 2;
    this.#table.update(timings);
    this.#graph?.colour(timings.nodes);
    this.#showSelection();
  }

  #select(choose) {
    this.#choose = choose;
    this.#showSelection();
    this.#graph?.reveal();
    this.#table.reveal();
  }

  #showSelection() {
    const selection = this.#choose?.(this.#timings);
    show(this.#selection, selectionView(selection));
    this.#graph?.highlight(selection);
    this.#table.highlight(selection);
  }

  async #saveTrace() {
    const reply = await request("GET", `${this.path}/timings?format=trace`);
    saveFile(`${this.model.name}-${this.model.version}-trace.json`, reply.response);
  }

  async #reset() {
    const question = `Forget the timings of ${this.model.name}, version ${this.model.version}?`;
    if (!(await confirmed(question, note("New requests are timed afresh."), "Forget them"))) return;
    await request("DELETE", `${this.path}/timings`);
    await this.feed.refresh();
  }
}

export const timingsTab = (model, { signal, node }) => new TimingsTab(model, signal, node);
