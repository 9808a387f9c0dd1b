// A model's graph, coloured by time, beside a strip that shows the whole of it. The server lays it out.

import { h, setVars, show, svg } from "../lib/dom.js";
import { count, percent, tail } from "../lib/format.js";
import { Viewport } from "./viewport.js";

const KEYS_HELP =
  "Graph. Up and down follow the edges, left and right move along a row, plus and minus zoom.";
const OP_LETTERS = 15;
const NAME_LETTERS = 26;

function drawBox(node, [width, height]) {
  const [x, y] = node.center;
  const title = node.op ?? node.kind;
  const share = svg("text", { class: "share", x: width - 7, y: 14 });
  const caption = svg("text", { class: "name", x: 7, y: 27 }, tail(node.name, NAME_LETTERS));
  const element = svg(
    "g",
    {
      class: `box ${node.kind}${node.parent ? " nested" : ""}`,
      transform: `translate(${x - width / 2} ${y - height / 2})`,
    },
    svg("title", {}, `${node.name} (${title})`),
    svg("rect", { width, height, rx: node.op ? 5 : 12 }),
    svg(
      "text",
      { class: "title", x: 7, y: 14 },
      title.length > OP_LETTERS ? `${title.slice(0, OP_LETTERS - 1)}…` : title,
    ),
    caption,
    share,
  );
  return { ...node, element, share, caption, above: [], below: [] };
}

const outline = (edges) => edges.map(({ points }) => `M${points.join("L")}`).join("");

/** The uploaded node that a row is named after, such as the Conv of a fused Conv and Relu. */
function mainSource({ name, sources }) {
  return sources.find((source) => name === source || name.startsWith(`${source} (`)) ?? sources[0];
}

/** By uploaded name: the share of the rows that a node is part of, and of those that it is the main part of. */
function sharesOf(rows) {
  const shares = new Map();
  for (const row of rows) {
    const main = mainSource(row);
    for (const name of row.sources) {
      const { whole = 0, own } = shares.get(name) ?? {};
      shares.set(name, { whole: whole + row.share, own: name === main ? (own ?? 0) + row.share : own });
    }
  }
  return shares;
}

export class GraphView {
  #cursor = null; // the box that the arrow keys start from
  #hottest = null;
  #litEdges = svg("path", { class: "edges lit" });
  #strip = h("div", { class: "strip", "aria-hidden": "true" });
  #marks = svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" });
  #legend = h("span", { class: "legend muted" });
  #spoken = h("span", { class: "unseen", role: "status" });

  constructor(drawing, onSelect) {
    this.drawing = drawing;
    this.onSelect = onSelect;
    this.boxes = drawing.nodes.map((node) => drawBox(node, drawing.node_size));
    for (const box of this.boxes) box.element.addEventListener("click", () => this.#pick(box));
    for (const { from, to } of drawing.edges) {
      this.boxes[from].below.push(this.boxes[to]);
      this.boxes[to].above.push(this.boxes[from]);
    }
    const edges = svg("path", { class: "edges", d: outline(drawing.edges) });
    const picture = svg(
      "svg",
      { "aria-hidden": "true" },
      edges,
      this.#litEdges,
      this.boxes.map((box) => box.element),
    );
    this.viewport = new Viewport(picture, drawing.size, (top, height) => this.#markView(top, height));
    Object.assign(this.viewport.element, {
      role: "application",
      ariaLabel: KEYS_HELP,
      onkeydown: (e) => this.#onKey(e),
    });
    this.#strip.onpointerdown = this.#strip.onpointermove = (event) => event.buttons && this.#jump(event);
    this.element = [
      this.#toolbar(),
      h("div", { class: "canvas" }, this.viewport.element, show(this.#strip, this.#marks)),
    ];
    this.#startWhenShown();
  }

  colour(rows) {
    const shares = sharesOf(rows);
    const largest = [...shares.values()].reduce((most, { whole, own }) => Math.max(most, own ?? whole), 0);
    const marks = [];
    for (const box of this.boxes.filter(({ kind }) => kind === "op")) {
      const { whole, own } = shares.get(box.name) ?? {};
      const heat = (own ?? whole) / largest || 0;
      setVars(box.element, { heat: heat.toFixed(2) });
      box.element.classList.toggle("untimed", rows.length > 0 && whole === undefined);
      // A fused node's share is written once, on its main part, so that the figures add up.
      box.share.textContent = whole === undefined ? "" : own === undefined ? "fused" : percent(own);
      if (own) marks.push(`M0 ${box.center[1] / this.drawing.size[1]}h${heat}`);
      if (heat === 1) this.#hottest = box;
    }
    show(this.#marks, svg("path", { d: marks.join("") }));
    show(this.#legend, largest > 0 && ["0", h("span", { class: "ramp" }), `${percent(largest)} of the time`]);
  }

  /** `markOf` gives a box's `label`, the `detail` to show after its name, and its `tone`, or nothing. */
  mark(markOf) {
    for (const box of this.boxes) {
      const { label = "", detail = "", tone } = markOf(box) ?? {};
      box.share.textContent = label;
      box.caption.textContent =
        `${tail(box.name, Math.max(2, NAME_LETTERS - detail.length - 1))} ${detail}`.trim();
      for (const each of ["warn", "bad"]) box.element.classList.toggle(each, each === tone);
      box.element.classList.toggle("untimed", !label && !detail);
    }
  }

  highlight({ rows = [], box: chosen } = {}) {
    const names = new Set(rows.flatMap((row) => row.sources));
    const isLit = (box) => box === chosen || (box.kind === "op" && names.has(box.name));
    for (const box of this.boxes) box.element.classList.toggle("selected", isLit(box));
    this.#cursor = chosen ?? this.boxes.findLast(isLit);
    const touching = this.drawing.edges.filter(
      ({ from, to }) => isLit(this.boxes[from]) || isLit(this.boxes[to]),
    );
    this.#litEdges.setAttribute("d", outline(touching));
  }

  /** Scrolls to the selection. */
  reveal() {
    if (this.#cursor && !this.viewport.shows(this.#cursor.element))
      this.viewport.centreOn(this.#cursor.center);
  }

  #toolbar() {
    const button = (text, label, onclick) =>
      h("button", { onclick, title: label, "aria-label": label }, text);
    return h(
      "div",
      { class: "row" },
      h("h2", {}, "Graph"),
      h("span", { class: "muted grow" }, count(this.boxes.filter(({ op }) => op).length, "node")),
      this.#legend,
      button("−", "Zoom out", () => this.viewport.zoomOut()),
      button("+", "Zoom in", () => this.viewport.zoomIn()),
      button("Fit", "Fit the width", () => this.viewport.fitWidth()),
      this.#spoken,
    );
  }

  // The tab may be hidden when the drawing arrives, and then it has no size to fit.
  #startWhenShown() {
    const observer = new ResizeObserver(() => {
      if (!this.viewport.element.clientWidth) return;
      observer.disconnect();
      this.viewport.start((this.#cursor ?? this.#hottest ?? this.boxes[0]).center);
    });
    observer.observe(this.viewport.element);
  }

  #markView(top, height) {
    setVars(this.#strip, { top, height });
    this.#strip.classList.toggle("needless", height === 1);
  }

  #pick(box) {
    show(this.#spoken, `${box.name}, ${box.op ?? box.kind} ${box.share.textContent}`);
    this.onSelect(box);
  }

  #jump(event) {
    this.#strip.setPointerCapture(event.pointerId);
    const y = (event.offsetY / this.#strip.clientHeight) * this.drawing.size[1];
    this.viewport.centreOn([nearest(this.boxes, 1, y).center[0], y]);
  }

  #onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "+" || event.key === "=") this.viewport.zoomIn();
    if (event.key === "-") this.viewport.zoomOut();
    if (!event.key.startsWith("Arrow")) return;
    event.preventDefault();
    const next = this.#cursor ? this.#neighbour(this.#cursor, event.key) : this.boxes[0];
    if (next) this.#pick(next);
  }

  #neighbour({ above, below, center: [x, y] }, key) {
    const row = this.boxes.filter(({ center }) => center[1] === y);
    if (key === "ArrowLeft")
      return nearest(
        row.filter(({ center }) => center[0] < x),
        0,
        x,
      );
    if (key === "ArrowRight")
      return nearest(
        row.filter(({ center }) => center[0] > x),
        0,
        x,
      );
    return nearest(key === "ArrowUp" ? above : below, 1, y);
  }
}

function nearest(boxes, axis, position) {
  const distance = (box) => Math.abs(box.center[axis] - position);
  return boxes.reduce((best, box) => (distance(box) < distance(best) ? box : best), boxes[0]);
}
