// The curl command for a request.

import { storedToken } from "../lib/token.js";

export const REQUEST_FILE = "request.json";
const LONGEST_INLINE = 4000;

const quoted = (text) => `'${text.replaceAll("'", String.raw`'\''`)}'`;

export const needsFile = (body) => body.length > LONGEST_INLINE;

/** The token stays off the screen: the shell fills it in. */
export function curlCommand(path, body) {
  return [
    `curl ${quoted(new URL(path, location).href)}`,
    storedToken() && '-H "Authorization: Bearer $OPSERVE_API_TOKEN"',
    "-H 'Content-Type: application/json'",
    needsFile(body) ? `--data-binary @${REQUEST_FILE}` : `--data-raw ${quoted(body)}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}
