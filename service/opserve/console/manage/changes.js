// The changes that several tabs make.

import { getJson, modelPath, request } from "../lib/api.js";
import { confirmed } from "../lib/actions.js";
import { h, note } from "../lib/dom.js";
import { signatureTable } from "../model/summary.js";

export function changeSettings(name, changes) {
  const body = typeof changes === "string" ? changes : JSON.stringify(changes);
  return request("PATCH", `${modelPath(name)}/settings`, { body });
}

/** A warning for each of `versions` that takes or gives other things than the default. */
export async function signatureWarnings({ name, default_version: current }, versions) {
  const [usual, ...others] = await Promise.all(
    [current, ...versions].map((each) => getJson(modelPath(name, each))),
  );
  const withoutSizeNames = (key, value) =>
    key === "shape" && value ? value.map((size) => (typeof size === "string" ? -1 : size)) : value;
  const signature = ({ inputs, outputs }) => JSON.stringify([inputs, outputs], withoutSizeNames);
  const warning = (other) => [
    h(
      "p",
      { class: "notice warn" },
      `Version ${other.version} has other inputs or outputs than version ${current}, so callers may fail. It has these:`,
    ),
    signatureTable(other),
  ];
  const isKnown = ({ outputs }) => outputs.length > 0 && usual.outputs.length > 0;
  return others.filter((other) => isKnown(other) && signature(other) !== signature(usual)).map(warning);
}

/** It also ends a split and that version's shadow, which would keep callers from it or compare it with itself. */
export async function makeDefault(model, version, action) {
  const { name, default_version: current, settings } = model;
  const ended = {
    ...(settings.traffic && { traffic: null }),
    ...(settings.shadow?.version === version && { shadow: null }),
  };
  const details = [
    note(`It replaces version ${current} for every request that names none. That version is kept.`),
    "traffic" in ended && note("The split of traffic ends."),
    "shadow" in ended && note("Its shadow ends."),
    await signatureWarnings(model, [version]),
  ];
  if (await confirmed(`Make version ${version} of ${name} the default?`, details, action))
    await changeSettings(name, { default_version: version, ...ended });
}
