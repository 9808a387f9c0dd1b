// The first page: every model, beside the upload form.

import { h, note, prose, show, table } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { live } from "../lib/live.js";
import { batchingVerdict, modelLink, stateBadge } from "../model/summary.js";
import { uploadForm } from "./upload.js";

const VERSIONS_SHOWN = 5;

function versionLinks({ name, versions, default_version: current }) {
  const shown = versions.filter(
    (version, at) => version === current || at >= versions.length - VERSIONS_SHOWN,
  );
  const link = (version) => {
    const label = `Version ${version}${version === current ? ", the default" : ""}`;
    const attributes = { class: version === current && "default", title: label, "aria-label": label };
    return h("a", { href: modelLink(name, version), ...attributes }, String(version));
  };
  const hidden = versions.length - shown.length;
  return h(
    "div",
    { class: "versions" },
    shown.map(link),
    hidden > 0 && h("span", { class: "muted" }, `+${hidden}`),
  );
}

function modelRow(model) {
  return [
    h("a", { href: modelLink(model.name), class: "name" }, model.name),
    stateBadge(model.state),
    versionLinks(model),
    model.error
      ? h("span", { class: "failure" }, prose(model.error))
      : batchingVerdict(model.batching, model),
  ];
}

export function modelsPage(signal) {
  let models = [];
  const list = h("div", { class: "card model-list" }, note("Loading…"));
  const total = h("span", { class: "muted grow" });
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter models",
    oninput: render,
  });

  function render() {
    const focused = list.contains(document.activeElement) && document.activeElement.hash;
    const found = models.filter(({ name }) => name.toLowerCase().includes(filter.value.trim().toLowerCase()));
    const nothing = models.length
      ? "No model has such a name."
      : "There are no models yet. Upload the first one.";
    show(
      list,
      found.length ? table(["Name", "State", "Versions", "Batching"], found.map(modelRow)) : note(nothing),
    );
    show(total, count(found.length, "model"));
    [...list.querySelectorAll("a")].find((link) => link.hash === focused)?.focus();
  }

  function onChange(reply) {
    models = reply.models;
    render();
  }

  function onError() {
    if (!models.length) show(list, note("The models could not be listed."));
  }

  const { errors, refresh } = live("models", signal, onChange, { onError });
  return h(
    "div",
    { class: "page" },
    h("div", { class: "row" }, h("h1", {}, "Models"), total, filter),
    errors,
    // The form comes first, so that the Tab key need not pass every model to reach it.
    h("div", { class: "models-layout" }, uploadForm(refresh), list),
  );
}
