// The tab that runs one input, and shows every tensor on the graph and in a table.

import { getJson, jsonOf, modelPath, request } from "../lib/api.js";
import { card, h, note, prose, show, table } from "../lib/dom.js";
import { count, figure, number, shape } from "../lib/format.js";
import { formatJson } from "../lib/json.js";
import { errorBox } from "../lib/problems.js";
import { GraphView } from "../timings/graph.js";
import { requestEditor } from "./editor.js";

const MOST_ROWS = 200;
const LONGEST_SHOWN = 20_000;

const typeOf = (tensor) => [tensor.kind, tensor.datatype, shape(tensor.shape)].filter(Boolean).join(" ");

function verdict({ tensors, first_non_finite: first, failed }) {
  const notice = (tone, ...text) => h("p", { class: `notice ${tone}` }, h("span", {}, text));
  const code = (text) => h("code", {}, text);
  const odd = tensors.find((tensor) => tensor.non_finite);
  return [
    first &&
      notice(
        "bad",
        "The first NaN or infinity is made by node ",
        code(first.node),
        ` (${first.op}), in `,
        code(first.tensor),
        ".",
      ),
    !first &&
      odd &&
      notice("warn", code(odd.name), " has NaN or infinity, but no node made one from finite values."),
    failed &&
      notice(
        "bad",
        prose(failed.message),
        " It was given ",
        failed.inputs.map((each) => `${each.name} (${typeOf(each)})`).join(", "),
        ".",
      ),
    !odd && !failed && notice("good", `All ${count(tensors.length, "tensor")} are finite.`),
  ];
}

class InspectTab {
  #report = null;
  #sent = null; // the body that the report is for
  #graph = null;
  #drawing = h("section", { class: "card graph", "aria-label": "Graph" }, note("Drawing the graph…"));
  #outcome = h("div", { class: "slot stack", role: "status" });
  #list = h("div", { class: "scroll" }, note("Nothing has been inspected yet."));
  #values = h("div", { class: "slot stack" });
  #filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter tensors" });
  #button = h("button", { class: "primary", onclick: () => this.#inspect() }, "Inspect");

  constructor(model, signal) {
    this.signal = signal;
    this.path = modelPath(model.name, model.version);
    this.editor = requestEditor(
      model,
      signal,
      () => this.#inspect(),
      (error) => show(this.#outcome, errorBox(error)),
    );
    this.#filter.addEventListener("input", () => this.#showList());
    const heading = h("div", { class: "row" }, h("h2", { class: "grow" }, "Tensors"), this.#filter);
    const tensors = h(
      "section",
      { class: "card tensors", "aria-label": "Tensors" },
      heading,
      this.#list,
      this.#values,
    );
    const input = card("Input", this.editor.element, h("div", { class: "row" }, this.#button), this.#outcome);
    this.element = h(
      "div",
      { class: "timings inspect" },
      h("div", { class: "stack" }, this.#drawing),
      h("div", { class: "stack" }, input, tensors),
    );
    this.#draw();
  }

  async #draw() {
    try {
      this.#graph = new GraphView(await getJson(`${this.path}/graph`, this.signal), (box) =>
        this.#select(box.name, box),
      );
      show(this.#drawing, this.#graph.element);
      this.#mark();
    } catch (error) {
      show(this.#drawing, errorBox(error, error.status !== 413 && (() => this.#draw())));
    }
  }

  #post(body) {
    return request("POST", `${this.path}/inspect`, { body, signal: this.signal });
  }

  async #inspect() {
    if (this.#button.disabled) return;
    this.#button.disabled = true;
    show(this.#outcome, note("Inspecting…"));
    try {
      const sent = this.editor.body.value;
      [this.#report, this.#sent] = [await jsonOf(await this.#post(sent)), sent];
      show(this.#outcome, verdict(this.#report));
      show(this.#values);
      this.#showList();
      this.#mark();
    } catch (error) {
      show(this.#outcome, errorBox(error));
    }
    this.#button.disabled = false;
  }

  #mark() {
    if (!this.#report) return;
    const { tensors, first_non_finite: first, failed } = this.#report;
    const marks = new Map();
    for (const tensor of tensors.toReversed()) {
      const mark = {
        label: tensor.non_finite ? "not finite" : "",
        detail: shape(tensor.shape),
        tone: tensor.non_finite && "warn",
      };
      marks.set(`port ${tensor.name}`, mark);
      if (tensor.node && !marks.get(`op ${tensor.node}`)?.tone) marks.set(`op ${tensor.node}`, mark);
    }
    if (first)
      marks.set(`op ${first.node}`, { ...marks.get(`op ${first.node}`), label: "first", tone: "bad" });
    if (failed) marks.set(`op ${failed.node}`, { label: "failed", tone: "bad" });
    this.#graph?.mark((box) => marks.get(`${box.kind === "op" ? "op" : "port"} ${box.name}`));
    if (first ?? failed) this.#select((first ?? failed).node);
  }

  #select(name, box) {
    this.#graph?.highlight({ box, rows: box ? [] : [{ sources: [name] }] });
    this.#graph?.reveal();
    this.#showList(name);
    this.#list.querySelector(".selected")?.scrollIntoView({ block: "nearest" });
  }

  #showList(selected) {
    if (!this.#report) return;
    const wanted = this.#filter.value.trim().toLowerCase();
    const found = this.#report.tensors.filter(({ name, node }) =>
      `${name} ${node}`.toLowerCase().includes(wanted),
    );
    const isSelected = (tensor) => (tensor.node ?? tensor.name) === selected;
    const start = Math.max(
      0,
      Math.min(found.findIndex(isSelected) - MOST_ROWS / 2, found.length - MOST_ROWS),
    );
    const shown = found.slice(start, start + MOST_ROWS);
    const row = (tensor) => [
      h(
        "button",
        { class: "link", title: "Show its values", onclick: () => this.#showValues(tensor) },
        tensor.name,
      ),
      typeOf(tensor),
      ...[tensor.min, tensor.max, tensor.mean].map(figure),
      tensor.non_finite ? h("span", { class: "failure" }, number(tensor.non_finite)) : "",
    ];
    const rows = table(["Tensor", "Type", "Min", "Max", "Mean", "Not finite"], shown.map(row));
    shown.forEach((tensor, at) => rows.tBodies[0].rows[at].classList.toggle("selected", isSelected(tensor)));
    const rest =
      found.length > shown.length &&
      note(`These are ${shown.length} of ${number(found.length)}; filter, or choose a node.`);
    show(this.#list, rows, rest);
  }

  async #showValues({ name, node }) {
    const place = h("div", { class: "stack" }, note(`Reading ${name}…`));
    show(this.#values, place);
    this.#graph?.highlight({ rows: [{ sources: [node] }] });
    this.#graph?.reveal();
    // The body stays as it was typed, since JavaScript cannot parse all that the server can.
    const body = this.#sent.replace(/}\s*$/, () => `, "tensors": ${JSON.stringify([name])}}`);
    try {
      // From the text, since parsing would lose -0.0. Only this tensor has data.
      const reply = await (await this.#post(body)).response.text();
      const text = formatJson(reply.split(',"data":')[1]);
      const rest =
        text.length > LONGEST_SHOWN && note(prose("This is only the start; `opserve inspect` gives it all."));
      show(
        place,
        h("h3", {}, name),
        h("pre", { class: "reply", tabindex: 0 }, text.slice(0, LONGEST_SHOWN)),
        rest,
      );
    } catch (error) {
      show(place, errorBox(error));
    }
  }
}

export const inspectTab = (model, { signal }) => new InspectTab(model, signal);
