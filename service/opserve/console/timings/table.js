// The sortable table of timings, by node, op type or group.

import { arrowKeys, h, setVars, show } from "../lib/dom.js";
import { count, duration, number, percent } from "../lib/format.js";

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
  groups: [
    { key: "group", title: "Group" },
    { key: "nodes", title: "Nodes", format: number },
    FIGURES[0],
    { key: "run_us", title: "A run", format: duration },
  ],
};
const ID_KEYS = { nodes: "name", ops: "op", groups: "group" };
const PAGE_ROWS = 100; // a browser takes too long to lay out thousands at every refresh

const collator = new Intl.Collator("en", { numeric: true });
const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
const idOf = (row) => row.name ?? row.op ?? row.group;

export class TimingsTable {
  #timings = { nodes: [], ops: [], groups: [] };
  #view = "nodes";
  #order = { key: "share", descending: true };
  #page = 0;
  #selected = new Set();
  #lines = new Map(); // by id

  #head = h("tr");
  #body = arrowKeys(h("tbody"), "button");
  #scroller = h("div", { class: "scroll" }, h("table", {}, h("thead", {}, this.#head), this.#body));
  #range = h("span", { class: "muted" });
  #back = h("button", { "aria-label": "Previous rows", onclick: () => this.#turnTo(this.#page - 1) }, "‹");
  #forward = h("button", { "aria-label": "Next rows", onclick: () => this.#turnTo(this.#page + 1) }, "›");
  #filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter timings" });

  constructor(onSelect) {
    this.onSelect = onSelect;
    this.#filter.addEventListener("input", () => this.#turnTo(0));
    const choice = (view, title) => {
      const radio = h("input", { type: "radio", name: "view", checked: view === this.#view });
      radio.addEventListener("change", () => this.#switchTo(view));
      return h("label", { class: "row" }, radio, title);
    };
    const choices = h(
      "div",
      { class: "row grow" },
      choice("nodes", "By node"),
      choice("ops", "By op type"),
      choice("groups", "By group"),
    );
    this.element = h(
      "section",
      { class: "card timing-table", "aria-label": "Timings" },
      h("div", { class: "row" }, choices, this.#range, this.#back, this.#forward, this.#filter),
      this.#scroller,
    );
    this.#switchTo("nodes");
  }

  update(timings) {
    this.#timings = timings;
    // A row must not move away from under a pointer that is about to click it.
    const isAimedAt = this.#body.matches(":hover, :active") && timings[this.#view].length > 0;
    if (isAimedAt) this.#showFigures();
    else this.#render();
  }

  highlight(selection) {
    this.selection = selection;
    this.#selected = new Set(selection?.rows.map((row) => row[ID_KEYS[this.#view]]));
    for (const [id, line] of this.#lines) line.classList.toggle("selected", this.#selected.has(id));
  }

  /** Scrolls to the selection. */
  reveal() {
    const rows = this.#rows();
    const at = rows.findIndex((row) => this.#selected.has(idOf(row)));
    if (at < 0) return;
    if (!this.#lines.has(idOf(rows[at]))) this.#turnTo(Math.floor(at / PAGE_ROWS));
    this.#lines.get(idOf(rows[at])).scrollIntoView({ block: "nearest" });
  }

  #switchTo(view) {
    this.#view = view;
    this.#lines.clear();
    const heading = ({ key, title, format }) => {
      const button = h("button", { onclick: () => this.#sortBy(key, Boolean(format)) }, title);
      return h("th", { scope: "col", class: format ? `number ${key}` : key, "data-key": key }, button);
    };
    show(this.#head, COLUMNS[view].map(heading));
    if (!COLUMNS[view].some(({ key }) => key === this.#order.key))
      this.#order = { key: "share", descending: true };
    this.#turnTo(0);
    this.highlight(this.selection);
  }

  #sortBy(key, isNumber) {
    this.#order = { key, descending: key === this.#order.key ? !this.#order.descending : isNumber };
    this.#turnTo(0);
  }

  #turnTo(page) {
    this.#page = page;
    this.#render();
    this.#scroller.scrollTop = 0;
  }

  #rows() {
    const { key, descending } = this.#order;
    const wanted = this.#filter.value.trim().toLowerCase();
    return this.#timings[this.#view]
      .filter((row) => [row.name, row.op, row.group, row.sources].join(" ").toLowerCase().includes(wanted))
      .sort((a, b) => compare(a[key], b[key]) * (descending ? -1 : 1));
  }

  #line(row) {
    const cell = ({ key, format }, at) => {
      if (format) return h("td", { class: `number ${key}` });
      const parts = (row[key] || "(no prefix)").split(/(?<=\/)/);
      const text = h(
        "bdi",
        {},
        parts.map((part) => [part, h("wbr")]),
      );
      return h("td", { class: key, title: row[key] }, at ? text : h("button", { tabindex: -1 }, text));
    };
    const attributes = {
      class: this.#selected.has(idOf(row)) && "selected",
      onclick: () => this.onSelect(row),
    };
    return h("tr", attributes, COLUMNS[this.#view].map(cell));
  }

  #showFigures() {
    const rows = this.#timings[this.#view];
    for (const row of rows) {
      const line = this.#lines.get(idOf(row));
      if (!line) continue;
      setVars(line, { bar: row.share / (rows[0].share || 1) });
      COLUMNS[this.#view].forEach(({ key, format }, at) => format && show(line.cells[at], format(row[key])));
    }
  }

  #render() {
    const rows = this.#pageOf(this.#rows());
    const focused = this.#body.contains(document.activeElement) && document.activeElement;
    this.#lines = new Map(rows.map((row) => [idOf(row), this.#lines.get(idOf(row)) ?? this.#line(row)]));
    const lines = [...this.#lines.values()];
    if (lines.length !== this.#body.rows.length || lines.some((line, at) => line !== this.#body.rows[at])) {
      show(this.#body, lines);
      lines.forEach((line, at) => (line.querySelector("button").tabIndex = at ? -1 : 0));
      if (focused) focused.focus({ preventScroll: true });
    }
    this.#showFigures();

    const direction = this.#order.descending ? "descending" : "ascending";
    for (const cell of this.#head.cells)
      cell.ariaSort = cell.dataset.key === this.#order.key ? direction : null;
  }

  /** The current page's rows. Also brings the buttons that turn it up to date. */
  #pageOf(rows) {
    const last = Math.max(0, Math.ceil(rows.length / PAGE_ROWS) - 1);
    this.#page = Math.max(0, Math.min(this.#page, last));
    const first = this.#page * PAGE_ROWS;
    const page = rows.slice(first, first + PAGE_ROWS);
    const part = `${number(first + 1)} to ${number(first + page.length)} of ${number(rows.length)}`;
    show(this.#range, last ? part : count(rows.length, "row"));
    this.#back.hidden = this.#forward.hidden = !last;
    this.#back.ariaDisabled = this.#page === 0;
    this.#forward.ariaDisabled = this.#page === last;
    return page;
  }
}
