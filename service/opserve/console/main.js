// Shows the page that the URL's fragment names: #/models, #/models/NAME/TAB?version=N or #/ops/DOMAIN/NAME.

import { markCurrent } from "./lib/dom.js";
import { errorBox } from "./lib/problems.js";
import { modelPage } from "./pages/model.js";
import { modelsPage } from "./pages/models.js";
import { opsPage } from "./pages/ops.js";

const main = document.querySelector("main");
// Each page has a signal that ends its requests. It aborts only when the page is out of sight.
let shown = null;
let latest = null;

async function buildPage(signal) {
  const [path, query] = location.hash.slice(2).split("?");
  const [section, first, second] = path.split("/").map(decodeURIComponent);
  markCurrent(document.querySelectorAll(".top nav a"), section === "ops" ? "#/ops" : "#/models");
  if (section === "ops") return opsPage(first, second, signal);
  return first ? modelPage(first, new URLSearchParams(query), second, signal) : modelsPage(signal);
}

async function show() {
  const visit = new AbortController();
  latest = visit;
  main.ariaBusy = "true";
  const page = await buildPage(visit.signal).catch((error) => errorBox(error, show));
  if (visit !== latest) return visit.abort();
  shown?.abort();
  shown = visit;
  main.replaceChildren(page);
  main.ariaBusy = null;
  document.title = `${main.querySelector("h1")?.textContent ?? "Error"} · opserve`;
}

addEventListener("hashchange", async () => {
  const focusedId = document.activeElement.id;
  await show();
  (document.getElementById(focusedId) ?? main).focus({ preventScroll: true });
});

// A file that misses the drop zone would replace the console in this tab.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}

show();
