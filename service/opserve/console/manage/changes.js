// The changes that several tabs make.

import { modelPath, request } from "../lib/api.js";
import { confirmed } from "../lib/actions.js";
import { note } from "../lib/dom.js";

export function changeSettings(name, changes) {
  const body = typeof changes === "string" ? changes : JSON.stringify(changes);
  return request("PATCH", `${modelPath(name)}/settings`, { body });
}

/** It also ends a split and that version's shadow, which would keep callers from it or compare it with itself. */
export async function makeDefault({ name, default_version: current, settings }, version, action) {
  const ended = {
    ...(settings.traffic && { traffic: null }),
    ...(settings.shadow?.version === version && { shadow: null }),
  };
  const details = [
    note(`It replaces version ${current} for every request that names none. That version is kept.`),
    "traffic" in ended && note("The split of traffic ends."),
    "shadow" in ended && note("Its shadow ends."),
  ];
  if (await confirmed(`Make version ${version} of ${name} the default?`, details, action))
    await changeSettings(name, { default_version: version, ...ended });
}
