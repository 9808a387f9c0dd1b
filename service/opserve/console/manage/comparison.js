// Charts of how far two versions' answers and times differ.

import { h, note } from "../lib/dom.js";
import { count, duration, figure, number, percent } from "../lib/format.js";

const LEAST_ERROR = 1e-7; // what rounding alone gives
const ROUNDING = 1e-4;

const onLogScale = (error) => Math.max(0, Math.min(1, 1 - Math.log(error) / Math.log(LEAST_ERROR)));

/** Each row is a name, the lengths of a bar and of a line from 0 to 1, and the figures. */
function barChart(legend, headings, rows) {
  const cells = (tag, texts) => texts.map((text) => h(tag, { class: "number" }, text));
  const row = ([name, mean, p99, figures]) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, name),
      h("td", { class: "plot" }, mean !== null && h("div", { class: "range", vars: { mean, p99 } })),
      cells("td", figures),
    );
  const head = h("thead", {}, h("tr", {}, h("td"), h("th", {}, legend), cells("th", headings)));
  return h("table", { class: "stages chart" }, head, h("tbody", {}, rows.map(row)));
}

export function agreementChart(outputs) {
  const row = ({ name, mean_error: mean, max_error: worst, agreement }) => [
    name,
    mean === null ? null : onLogScale(mean),
    onLogScale(worst),
    [figure(mean), figure(worst), agreement === null ? "" : percent(agreement)],
  ];
  return barChart(
    "Relative error, from 1e-7 to 1 on a log scale",
    ["Mean", "Worst", "Same label"],
    outputs.map(row),
  );
}

function verdict({ version, against, requests, failures, failure_codes: codes, outputs }) {
  const notice = (tone, text) => h("p", { class: `notice ${tone}` }, text);
  if (!requests) return note(`No request to version ${against} has been compared yet.`);
  if (failures)
    return notice(
      "bad",
      `Version ${version} failed on ${count(failures, "request")}: ${Object.keys(codes).join(", ")}.`,
    );
  const differing = outputs.filter(
    ({ max_error: worst, agreement }) => worst > ROUNDING || (agreement ?? 1) < 1,
  );
  if (differing.length)
    return notice(
      "warn",
      `Version ${version} differs from version ${against} in ${differing.map(({ name }) => name).join(", ")}.`,
    );
  return notice("good", `Version ${version} agrees with version ${against}, up to rounding.`);
}

export function comparisonView(comparison) {
  const { latency, requests, dropped, failures, replica } = comparison;
  const longest = Math.max(1, ...Object.values(latency).flatMap((each) => [each.mean_us, each.p99_us]));
  const row = (side) => {
    const { mean_us, p50_us, p99_us } = latency[side];
    return [
      `Version ${comparison[side]}`,
      mean_us / longest,
      p99_us / longest,
      [mean_us, p50_us, p99_us].map(duration),
    ];
  };
  return [
    verdict(comparison),
    requests > failures && [
      agreementChart(comparison.outputs),
      barChart(
        "A run: bar to the mean, line to p99",
        ["Mean", "p50", "p99"],
        ["against", "version"].map(row),
      ),
    ],
    note(`${count(requests, "request")} compared on ${replica}, and ${number(dropped)} dropped under load.`),
  ];
}
