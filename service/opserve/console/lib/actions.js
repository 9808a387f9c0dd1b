// What happens around a change: asking first, showing a failure, and outlasting the page that began it.

import { h, show } from "./dom.js";
import { errorBox } from "./problems.js";

let running = 0;
addEventListener("beforeunload", (event) => running && event.preventDefault());

/** Resolves to whether the user agreed. `action` labels the button that does it. */
export function confirmed(question, details, action) {
  const buttons = [
    h("button", { value: "" }, "Cancel"),
    h("button", { class: "primary", value: "yes" }, action),
  ];
  const form = h("form", { method: "dialog", class: "stack" }, h("h2", {}, question), details);
  const dialog = h("dialog", { "aria-label": question }, form);
  form.append(h("div", { class: "row" }, buttons));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}

/** A place for the failure of the latest of its actions. */
export function actionSlot() {
  const element = h("div", { class: "slot" });
  async function run(work) {
    show(element);
    try {
      await work();
    } catch (error) {
      show(element, errorBox(error));
      element.scrollIntoView({ block: "nearest" });
    }
  }
  return { element, run };
}

/** Awaits long work that shows its outcome in `place`. If that is out of sight by then, every page shows a copy. */
export async function outlasting(title, place, work) {
  running++;
  await work().finally(() => running--);
  if (place.checkVisibility()) return;
  const copies = [...place.querySelectorAll(".notice")].slice(0, 1).map((each) => each.cloneNode(true));
  for (const button of copies.flatMap((copy) => [...copy.querySelectorAll("button")])) button.remove();
  const close = h("button", { onclick: () => message.remove() }, "Close");
  const message = h(
    "div",
    { class: "card" },
    h("div", { class: "row" }, h("h2", { class: "grow" }, title), close),
    copies,
  );
  if (copies.length) document.getElementById("outcomes").append(message);
}
