// The sortable table of timings, by node or by op type.

import { arrowKeys, h, note, show } from "../lib/dom.js";
import { duration, number, percent } from "../lib/format.js";

const FIGURES = [
  { key: "share", title: "Share", format: percent },
  { key: "mean_us", title: "Mean", format: duration },
  { key: "p50_us", title: "p50", format: duration },
  { key: "p99_us", title: "p99", format: duration },
  { key: "count", title: "Count", format: number },
];
const COLUMNS = {
  nodes: [{ key: "name", title: "Node" }, { key: "op", title: "Op" }, ...FIGURES],
  ops: [{ key: "op", title: "Op" }, { key: "nodes", title: "Nodes", format: number }, ...FIGURES],
};
// A browser takes too long to lay out thousands of rows at every refresh, so the rest come on demand.
const PAGE_ROWS = 200;

const collator = new Intl.Collator("en", { numeric: true });
const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
const idOf = (row) => row.name ?? row.op;

export class TimingsTable {
  #timings = { nodes: [], ops: [] };
  #view = "nodes";
  #order = { key: "share", descending: true };
  #limit = PAGE_ROWS;
  #selected = new Set();
  #lines = new Map(); // by id

  #head = h("tr");
  #body = arrowKeys(h("tbody"), "button");
  #foot = h("div", { class: "slot more" });
  #filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter timings" });

  constructor(onSelect) {
    this.onSelect = onSelect;
    this.#filter.addEventListener("input", () => this.#render());
    const choice = (view, title) => {
      const radio = h("input", { type: "radio", name: "view", checked: view === this.#view });
      radio.addEventListener("change", () => this.#switchTo(view));
      return h("label", { class: "row" }, radio, title);
    };
    const choices = h("div", { class: "row grow" }, choice("nodes", "By node"), choice("ops", "By op type"));
    const table = h("table", {}, h("thead", {}, this.#head), this.#body);
    this.element = h(
      "section", { class: "card timing-table", "aria-label": "Timings" },
      h("div", { class: "row" }, choices, this.#filter),
      h("div", { class: "scroll" }, table, this.#foot),
    );
    this.#switchTo("nodes");
  }

  update(timings) {
    this.#timings = timings;
    this.#render();
  }

  highlight(selection) {
    this.selection = selection;
    this.#selected = new Set(selection?.rows.map((row) => (this.#view === "ops" ? row.op : row.name)));
    for (const [id, line] of this.#lines) line.classList.toggle("selected", this.#selected.has(id));
  }

  /** Scrolls to the selection. */
  reveal() {
    const rows = this.#rows();
    const at = rows.findIndex((row) => this.#selected.has(idOf(row)));
    if (at >= this.#limit) this.#extend(at + 1);
    if (at >= 0) this.#lines.get(idOf(rows[at])).scrollIntoView({ block: "nearest" });
  }

  #switchTo(view) {
    this.#view = view;
    const heading = ({ key, title, format }) => {
      const button = h("button", { onclick: () => this.#sortBy(key, Boolean(format)) }, title);
      return h("th", { scope: "col", class: format ? `number ${key}` : key, "data-key": key }, button);
    };
    show(this.#head, COLUMNS[view].map(heading));
    if (!COLUMNS[view].some(({ key }) => key === this.#order.key)) this.#order = { key: "share", descending: true };
    this.#render();
    this.highlight(this.selection);
  }

  #sortBy(key, isNumber) {
    this.#order = { key, descending: key === this.#order.key ? !this.#order.descending : isNumber };
    this.#render();
  }

  #extend(limit) {
    this.#limit = limit;
    this.#render();
  }

  #rows() {
    const { key, descending } = this.#order;
    const wanted = this.#filter.value.trim().toLowerCase();
    return this.#timings[this.#view]
      .filter((row) => [row.name, row.op, row.sources].join(" ").toLowerCase().includes(wanted))
      .sort((a, b) => compare(a[key], b[key]) * (descending ? -1 : 1));
  }

  #line(row, largest) {
    const cell = ({ key, format }, at) => {
      if (format) {
        const vars = key === "share" ? { bar: row.share / largest } : {};
        return h("td", { class: `number ${key}`, vars }, format(row[key]));
      }
      const text = h("bdi", {}, row[key]);
      return h("td", { class: key, title: row[key] }, at ? text : h("button", { tabindex: -1 }, text));
    };
    const attributes = { class: this.#selected.has(idOf(row)) && "selected", onclick: () => this.onSelect(row) };
    return h("tr", attributes, COLUMNS[this.#view].map(cell));
  }

  #render() {
    const rows = this.#rows();
    const largest = this.#timings[this.#view][0]?.share || 1;
    const [focusedId] = [...this.#lines].find(([, line]) => line.contains(document.activeElement)) ?? [];
    this.#lines = new Map(rows.slice(0, this.#limit).map((row) => [idOf(row), this.#line(row, largest)]));
    show(this.#body, [...this.#lines.values()]);
    this.#body.querySelector("button")?.setAttribute("tabindex", 0);
    this.#lines.get(focusedId)?.querySelector("button").focus({ preventScroll: true });

    const direction = this.#order.descending ? "descending" : "ascending";
    for (const cell of this.#head.cells) cell.ariaSort = cell.dataset.key === this.#order.key ? direction : null;
    const more = h("button", { onclick: () => this.#extend(Infinity) }, `Show all ${number(rows.length)}`);
    show(this.#foot, rows.length > this.#limit && more, !rows.length && note("Nothing to show."));
  }
}
