// A place to drop files on, or to choose them.

import { h, note, show } from "./dom.js";
import { bytes } from "./format.js";

export function dropZone({ title, hint, ...attributes }, onFiles, onError) {
  const picker = h("input", { type: "file", class: "unseen", ...attributes });
  const chosen = h("strong", {}, title);
  const zone = h("label", { class: "drop" }, picker, chosen, hint && note(hint));

  function take(files) {
    if (!files.length) return;
    show(
      chosen,
      files.map((file) => h("div", {}, `${file.name} (${bytes(file.size)})`)),
    );
    onFiles(files);
  }

  picker.addEventListener("change", () => {
    take([...picker.files]);
    picker.value = ""; // so that the same file can be chosen again once it is mended
  });
  zone.addEventListener("dragover", () => zone.classList.add("over"));
  zone.addEventListener("dragleave", () => zone.classList.remove("over"));
  zone.addEventListener("drop", ({ dataTransfer }) => {
    zone.classList.remove("over");
    const hasFolder = [...dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory);
    if (hasFolder) onError(new Error("That is a folder; drop the files in it."));
    else take([...dataTransfer.files]);
  });
  return zone;
}
