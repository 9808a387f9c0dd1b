// The chart of where a request's time goes, outside the model as well as in it.

import { h, note } from "../lib/dom.js";
import { count, duration, number } from "../lib/format.js";

export function stagesChart({ stages, batch_rows: batches }) {
  const title = h("h2", { class: "grow" }, "Stages of a request");
  if (!stages?.run.count) return [title, note("No requests yet.")];
  const entries = Object.entries(stages);
  const longest = Math.max(1, ...entries.flatMap(([, stage]) => [stage.mean_us, stage.p99_us]));
  const row = ([name, { mean_us, p50_us, p99_us }]) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, name),
      h(
        "td",
        { class: "plot" },
        h("div", { class: "range", vars: { mean: mean_us / longest, p99: p99_us / longest } }),
      ),
      [mean_us, p50_us, p99_us].map((time) => h("td", { class: "number" }, duration(time))),
    );
  const figures = ["Mean", "p50", "p99"].map((text) => h("th", { scope: "col", class: "number" }, text));
  const rows = `${count(batches.mean, "row")} a batch, at most ${number(batches.max)}`;
  return [
    h("div", { class: "row" }, title, note(`${count(stages.run.count, "request")} · ${rows}`)),
    h(
      "table",
      { class: "stages" },
      h(
        "thead",
        {},
        h("tr", {}, h("td"), h("th", { scope: "col" }, "Bar to the mean, line to p99"), figures),
      ),
      h("tbody", {}, entries.map(row)),
    ),
  ];
}
