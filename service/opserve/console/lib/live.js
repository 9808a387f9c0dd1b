// Keeps a view in step with a route.

import { request } from "./api.js";
import { h, show } from "./dom.js";
import { errorBox } from "./problems.js";

const INTERVAL_MS = 2000;

/**
 * Calls `onChange` with the route's JSON whenever that differs, until `signal` aborts.
 * `errors` is an element that shows a failure for as long as it lasts; `refresh` asks at once.
 */
export function live(path, signal, onChange, isWanted = () => true) {
  const errors = h("div", { class: "slot" });
  let latest = null;
  let tokenDeclined = false;

  async function refresh() {
    try {
      const text = await (await request("GET", path, { signal })).response.text();
      if (text !== latest) onChange(JSON.parse((latest = text)));
      tokenDeclined = false;
      show(errors);
    } catch (error) {
      tokenDeclined = error.status === 401;
      if (!errors.textContent.includes(error.message)) show(errors, errorBox(error, refresh));
    }
  }

  async function follow() {
    await refresh();
    while (!signal.aborted) {
      await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
      if (!document.hidden && !tokenDeclined && isWanted()) await refresh();
    }
  }

  follow();
  return { errors, refresh };
}
