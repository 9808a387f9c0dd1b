// The chart of a run's time by the size of its input.

import { h, note } from "../lib/dom.js";
import { bytes, count, duration, number, percent, shape } from "../lib/format.js";

const elements = (sizes) => sizes.reduce((product, size) => product * size, 1);

function largestInput(shapes) {
  const [largest] = Object.entries(shapes).sort(([, a], [, b]) => elements(b) - elements(a));
  return largest ? `${largest[0]} ${shape(largest[1])}` : "no tensor";
}

export function sizesChart({ sizes = [], all_runs: runs = 0 }) {
  const longest = Math.max(1, ...sizes.map((size) => size.run_us));
  const row = (size) => {
    const figures = [bytes(size.bytes), number(size.runs), duration(size.run_us), percent(size.share)];
    const input = largestInput(size.shapes);
    return h(
      "tr",
      {},
      h("th", { scope: "row", title: input }, input),
      h("td", { class: "plot" }, h("div", { class: "range", vars: { mean: size.run_us / longest, p99: 0 } })),
      figures.map((text) => h("td", { class: "number" }, text)),
    );
  };
  const headings = ["Size", "Runs", "A run", "Share"];
  return [
    h("div", { class: "row" }, h("h2", { class: "grow" }, "Runs by input size"), note(count(runs, "run"))),
    h(
      "table",
      { class: "stages" },
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          h("th", { scope: "col", colspan: 2 }, "Input such as"),
          headings.map((text) => h("th", { scope: "col", class: "number" }, text)),
        ),
      ),
      h("tbody", {}, sizes.map(row)),
    ),
  ];
}
