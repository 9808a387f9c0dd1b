// Sends a user's files to the routes that validate and upload.

import { becomeAdmin, jsonOf, modelPath, request } from "../lib/api.js";

// Exporters give every model such a name, so it would soon be a live model's.
const USUAL_NAME = /^(model|spec)([._-].*)?$/i;

const hasSuffix = (file, suffix) => file.name.toLowerCase().endsWith(suffix);

/** One request body for a spec, a model, or a model with its external data. */
export function packFiles(files) {
  if (!files.length) throw new Error("Choose a model or a spec first.");
  const models = files.length === 1 ? files : files.filter((file) => hasSuffix(file, ".onnx"));
  if (models.length !== 1) {
    throw new Error(
      "Several files must be one .onnx model and its external data; choose one model or spec at a time.",
    );
  }
  const [model] = models;
  const parts = new FormData();
  for (const file of files) parts.append(file === model ? "model" : "data", file);
  return {
    files,
    body: files.length === 1 ? model : parts,
    isSpec: hasSuffix(model, ".json"),
    suggestedName: model.name
      .replace(/\.[^.]*$/, "")
      .replace(/[^\w.-]+/g, "-")
      .replace(/^[._-]+|-$/g, "")
      .replace(USUAL_NAME, "")
      .slice(0, 128),
  };
}

async function prepare({ files }, signal) {
  // A browser refuses a file that was saved after it was chosen, and would report that as a network error.
  for (const file of files) {
    await file
      .slice(0, 1)
      .arrayBuffer()
      .catch(() => {
        throw new Error(`${file.name} has changed or gone since it was chosen; choose it again.`);
      });
  }
  await becomeAdmin(signal);
}

export async function validate(pack, name, options) {
  await prepare(pack, options.signal);
  const body = pack.isSpec
    ? (await request("POST", "build", { ...options, body: pack.body })).response
    : pack.body;
  const report = await jsonOf(
    await request("POST", name ? `validate?${new URLSearchParams({ name })}` : "validate", {
      ...options,
      body,
    }),
  );
  if (!report.valid) throw Object.assign(new Error("The model is not valid."), { problems: report.problems });
  return report;
}

export async function upload(pack, name, query, options) {
  await prepare(pack, options.signal);
  const path = `${modelPath(name)}${pack.isSpec ? "/spec" : ""}?${new URLSearchParams(query)}`;
  const reply = await request("PUT", path, { ...options, body: pack.body });
  return { created: reply.status === 201, model: await jsonOf(reply) };
}
