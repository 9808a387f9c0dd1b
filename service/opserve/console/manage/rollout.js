// The tab that shadows a version, shows how it compares, and splits traffic between versions.

import { modelPath } from "../lib/api.js";
import { actionSlot, confirmed } from "../lib/actions.js";
import { card, h, note, show } from "../lib/dom.js";
import { percent } from "../lib/format.js";
import { live } from "../lib/live.js";
import { problemList } from "../lib/problems.js";
import { changeSettings, makeDefault, signatureWarnings } from "./changes.js";
import { comparisonView } from "./comparison.js";

const numberField = (value, attributes) =>
  h("input", { type: "number", min: 0, step: "any", required: true, value, ...attributes });

function form(act, work, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    act(work);
  };
  return h("form", { class: "stack", onsubmit }, children);
}

function shadowView(model, act) {
  const {
    name,
    versions,
    default_version: current,
    settings: { shadow },
  } = model;
  if (shadow) {
    const isDefault = shadow.version === current;
    const promote = h(
      "button",
      { class: "primary", onclick: () => act(() => makeDefault(model, shadow.version, "Promote")) },
      `Promote version ${shadow.version}`,
    );
    const stop = h(
      "button",
      { onclick: () => act(() => changeSettings(name, { shadow: null })) },
      "Stop the shadow",
    );
    const text = `Version ${shadow.version} also runs ${percent(shadow.share)} of the requests to version ${current}. No caller gets its answers.`;
    return [
      note(isDefault ? `Version ${current} is the default now, so nothing is compared.` : text),
      h("div", { class: "row" }, !isDefault && promote, stop),
    ];
  }
  const others = versions.toReversed().filter((version) => version !== current);
  const candidate = h(
    "select",
    {},
    others.map((version) => h("option", { value: version }, `Version ${version}`)),
  );
  const share = numberField(100, { max: 100 });
  return form(
    act,
    () =>
      changeSettings(name, {
        shadow: { version: Number(candidate.value), share: share.valueAsNumber / 100 },
      }),
    note(
      `Run requests on a candidate too, after version ${current} has answered them, and compare the answers.`,
    ),
    h(
      "div",
      { class: "row" },
      h("label", { class: "field" }, "Candidate", candidate),
      h("label", { class: "field" }, "Share of requests, in %", share),
    ),
    h("div", { class: "row" }, h("button", { class: "primary" }, "Start the shadow")),
  );
}

function splitView(model, act) {
  const { name, versions, default_version: current } = model;
  const { traffic } = model.settings;
  const weightOf = (version) => (traffic ? (traffic[version] ?? 0) : version === current ? 100 : 0);
  const fields = versions.toReversed().map((version) => [version, numberField(weightOf(version))]);

  async function change(weights, action) {
    const total = Object.values(weights ?? {}).reduce((sum, weight) => sum + weight, 0);
    if (weights && !total) throw new Error("Give at least one version a weight above 0.");
    const shares = Object.entries(weights ?? { [current]: 1 }).map(([version, weight]) =>
      note(`Version ${version} answers ${percent(weight / (total || 1))}.`),
    );
    const warnings = await signatureWarnings(model, Object.keys(weights ?? {}));
    if (await confirmed(`Change who answers for ${name}?`, [shares, warnings], action))
      await changeSettings(name, { traffic: weights });
  }

  const typed = () =>
    Object.fromEntries(
      fields.map(([version, field]) => [version, field.valueAsNumber]).filter(([, weight]) => weight),
    );
  const end = h(
    "button",
    { type: "button", onclick: () => act(() => change(null, "End it")) },
    "End the split",
  );
  return form(
    act,
    () => change(typed(), "Split"),
    note(
      traffic
        ? "Requests that name no version are split by these weights."
        : `Version ${current} answers all requests that name no version.`,
    ),
    h(
      "div",
      { class: "row" },
      fields.map(([version, field]) => h("label", { class: "field" }, `Weight of version ${version}`, field)),
    ),
    h("div", { class: "row" }, h("button", { class: "primary" }, "Split the traffic"), traffic && end),
  );
}

export function rolloutTab(first, { signal, refresh }) {
  const [shadow, split, comparison] = [0, 1, 2].map(() => h("div", { class: "stack" }));
  const [failure, warnings] = [actionSlot(), h("div", { class: "slot" })];
  const act = (work) => failure.run(() => work().then(refresh));
  const left = h(
    "div",
    { class: "stack" },
    failure.element,
    warnings,
    card("Shadow", shadow),
    card("Split", split),
  );
  const element = h("div", { class: "columns" }, left, card("Comparison", comparison));
  let following = new AbortController();
  let shownFor;

  function follow({ name, default_version: current, settings }) {
    following.abort();
    following = new AbortController();
    if (!settings.shadow || settings.shadow.version === current)
      return show(comparison, note("Start a shadow to see how its answers compare."));
    const figures = h("div", { class: "stack" });
    const until = AbortSignal.any([signal, following.signal]);
    const feed = live(
      `${modelPath(name)}/comparison`,
      until,
      (reply) => show(figures, comparisonView(reply)),
      { isWanted: () => !element.hidden },
    );
    show(comparison, feed.errors, figures);
  }

  function update(model) {
    show(
      warnings,
      problemList(model.warnings.filter(({ code }) => ["rollout_broken", "split_differs"].includes(code))),
    );
    const { versions, default_version: current, settings } = model;
    const key = JSON.stringify([versions, current, settings.shadow, settings.traffic]);
    if (key === shownFor) return; // or it would wipe what is being typed
    shownFor = key;
    const alone = () => note("This needs a second version. Upload one without making it the default.");
    show(shadow, versions.length > 1 || settings.shadow ? shadowView(model, act) : alone());
    show(split, versions.length > 1 || settings.traffic ? splitView(model, act) : alone());
    follow(model);
  }

  update(first);
  return { element, update };
}
