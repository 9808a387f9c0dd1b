// Calls to the server. Paths are relative, so that the console works under a proxy's prefix.

import { parseJson } from "./json.js";
import { askForToken, storedToken, storeToken } from "./token.js";

class ApiError extends Error {
  constructor(message, status = 0, problems = [], code = null) {
    super(message);
    Object.assign(this, { status, problems, code });
  }
}

// XMLHttpRequest, because fetch cannot report an upload's progress.
function send(method, path, token, { body, signal, onProgress, onText, timeout = 0 }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const xhr = new XMLHttpRequest();
    const abort = () => xhr.abort();
    xhr.open(method, path);
    Object.assign(xhr, { responseType: onText ? "text" : "blob", timeout });
    // A header's characters are its bytes, and the server compares those of UTF-8.
    if (token)
      xhr.setRequestHeader(
        "Authorization",
        `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`,
      );
    if (onText) xhr.setRequestHeader("Accept", "application/x-ndjson");
    if (onText) xhr.onprogress = () => xhr.status === 200 && onText(xhr.response);
    if (onProgress) xhr.upload.onprogress = (event) => onProgress(event.loaded, event.total);
    xhr.onload = () => resolve(onText ? { status: xhr.status, response: new Blob([xhr.response]) } : xhr);
    xhr.ontimeout = () =>
      reject(
        new ApiError(`The server has not answered in ${timeout / 1000} s; it may be hung or overloaded.`),
      );
    xhr.onerror = () => reject(new ApiError("The server cannot be reached; check that it is running."));
    xhr.onabort = () => reject(signal?.reason);
    xhr.onloadend = () => signal?.removeEventListener("abort", abort);
    signal?.addEventListener("abort", abort);
    xhr.send(body);
  });
}

async function errorOf(reply) {
  try {
    const { error, problems, code } = JSON.parse(await reply.response.text());
    if (error) return new ApiError(error, reply.status, problems, code);
  } catch {
    // Not JSON, so not from opserve.
  }
  return new ApiError(`A proxy in front of the server answered with status ${reply.status}.`, reply.status);
}

/** What to ask the user for, or null if the reply does not refuse the token. */
async function wantedToken(reply) {
  if (reply.status !== 401 && reply.status !== 403) return null;
  const { message, code } = await errorOf(reply);
  if (reply.status === 403 && code !== "wrong_role") return null;
  const variable = message.match(/OPSERVE_\w+/)?.[0];
  if (variable) return `the server's ${variable}`;
  return /\badmin\b/.test(message) ? "a token with the role admin" : "your token";
}

/**
 * Resolves to the finished XMLHttpRequest, whose response is a Blob.
 * It asks for a token for as long as it is refused. `onText` gets the lines of progress so far.
 */
export async function request(method, path, options = {}) {
  let reply = await send(method, path, storedToken(), options);
  let wanted = await wantedToken(reply);
  for (let verdict = ""; wanted; verdict = "That token was refused. ") {
    const token = await askForToken(`${verdict}Enter ${wanted}.`);
    if (token === null) throw new ApiError(`This needs ${wanted}.`, 401);
    reply = await send(method, path, token, options);
    wanted = await wantedToken(reply);
    if (!wanted) storeToken(token);
  }
  if (reply.status >= 400) throw await errorOf(reply);
  return reply;
}

export async function jsonOf(reply) {
  return parseJson(await reply.response.text());
}

export async function getJson(path, signal) {
  return jsonOf(await request("GET", path, { signal }));
}

/** Settles the admin token before a large body is sent. No model may be called "stats", so 404 means yes. */
export async function becomeAdmin(signal) {
  await request("GET", "models/stats/onnx", { signal }).catch((error) => {
    if (error.status !== 404) throw error;
  });
}

export function modelPath(name, version) {
  return `models/${encodeURIComponent(name)}${version == null ? "" : `/versions/${encodeURIComponent(version)}`}`;
}
