// Keeps a view in step with a route.

import { request } from "./api.js";
import { h, show } from "./dom.js";
import { parseJson } from "./json.js";
import { errorBox } from "./problems.js";

const INTERVAL_MS = 2000;
const PATIENCE_MS = 6000;

/**
 * Calls `onChange` with the route's JSON whenever that differs or follows a failure, until `signal` aborts.
 * `errors` is an element that shows a failure for as long as it lasts; `onError` may give another to show.
 * `refresh` asks at once, and `first` settles after the first try.
 */
export function live(path, signal, onChange, { isWanted = () => true, onError } = {}) {
  const errors = h("div", { class: "slot" });
  let latest = null;
  let shownMessage = null;
  let tokenDeclined = false;
  let asked = 0;

  async function refresh() {
    const turn = ++asked;
    try {
      const text = await (await request("GET", path, { signal, timeout: PATIENCE_MS })).response.text();
      if (turn !== asked) return; // a later reply knows better
      if (text !== latest) onChange(parseJson((latest = text)));
      [tokenDeclined, shownMessage] = [false, null];
      show(errors);
    } catch (failure) {
      if (signal.aborted || turn !== asked) return;
      const error = onError?.(failure) ?? failure;
      [tokenDeclined, latest] = [failure.status === 401, null];
      if (error.message !== shownMessage) show(errors, errorBox(error, refresh));
      shownMessage = error.message;
    }
  }

  async function follow() {
    while (!signal.aborted) {
      await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
      if (!document.hidden && !tokenDeclined && isWanted()) await refresh();
    }
  }

  const first = refresh();
  first.then(follow);
  return { errors, refresh, first };
}
