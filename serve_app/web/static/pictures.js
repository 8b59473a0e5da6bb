// The pictures of a form, which are dropped, pasted or chosen. Each is {name, url, id}, with a `data:` URL.

import { button, element, picture } from "./dom.js";
import { keep, store } from "./keeping.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/** A message's content. Pictures go as they are, since scaling one would change the numbers. */
export function contentOf(text, pictures = []) {
  if (!pictures.length) return text;
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

async function load(file) {
  const name = file.name || "picture";
  if (file.type && !TYPES.includes(file.type)) throw new Error(`${name} is not a PNG, JPEG, WebP or GIF picture.`);
  try {
    const url = await new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
      reader.readAsDataURL(file);
    });
    await new Promise((onload, onerror) => Object.assign(new Image(), { onload, onerror, src: url }));
    return { name, url, id: crypto.getRandomValues(new Uint32Array(2)).join("-") };
  } catch {
    throw new Error(`${name} cannot be read as a picture. It may be damaged.`);
  }
}

export class Pictures {
  list = [];
  #node;

  /** `onChange(isAdded)` is called whenever `list` has changed. */
  constructor(view, onChange) {
    this.view = view;
    this.onChange = onChange;
    this.#node = view.form.querySelector(".pictures");
    const chooser = element("input", { type: "file", accept: TYPES.join(), multiple: "", hidden: "" });
    this.#node.after(chooser);
    view.fields.attach.addEventListener("click", () => chooser.click());
    chooser.addEventListener("change", () => {
      this.#add([...chooser.files]);
      chooser.value = ""; // or the same file could not be chosen twice
    });
    addEventListener("drop", ({ dataTransfer }) => view.root.hidden || this.#add([...dataTransfer.files]));
    addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // A word processor or a spreadsheet also offers a picture of the text that was copied.
      const isText = types.includes("text/plain") && types.includes("text/html");
      if (view.root.hidden || !files.length || isText) return;
      event.preventDefault();
      this.#add([...files]);
    });
  }

  restore() {
    const isLost = keep(`${this.view.name}-pictures`, () => this.list, (list) => this.show(list));
    if (isLost) this.view.status.failed("The pictures were too large for the browser to keep.");
  }

  show(list, isAdded = false) {
    this.list = list;
    const remove = (gone) => {
      this.show(this.list.filter((own) => own !== gone));
      this.view.fields.attach.focus();
      store();
    };
    const item = (own) =>
      element("li", {}, picture(own), button("×", () => remove(own), { "aria-label": `Remove ${own.name}` }));
    this.#node.replaceChildren(...list.map(item));
    this.onChange(isAdded);
    this.#node.dispatchEvent(new Event("input", { bubbles: true }));
  }

  #add(files) {
    if (!files.length) return;
    this.view.whenReady = this.view.whenReady.then(async () => {
      const outcomes = await Promise.allSettled(files.map(load));
      const added = outcomes.flatMap(({ value }) => value ?? []);
      if (added.length) this.show([...this.list, ...added], true);
      const problem = (words) => element("li", { class: "problem", role: "alert" }, words);
      this.#node.querySelectorAll(".problem").forEach((node) => node.remove());
      this.#node.append(...outcomes.flatMap(({ reason }) => (reason ? problem(reason.message) : [])));
      this.#node.scrollIntoView({ block: "nearest" });
      await store();
    });
  }
}

// Wherever a file is dropped, the browser would otherwise leave the page to show it.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
