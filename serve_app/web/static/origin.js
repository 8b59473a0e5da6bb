// A result belongs to the inputs that gave it, and never passes for that of others.

import { element } from "./dom.js";

const AND = new Intl.ListFormat("en");

/** Frames a result. Once an input differs, the frame is titled, and can be folded away. */
export class Origin {
  #title = element("summary", { hidden: "" });
  #inputs = {};

  /** `read()` gives the form's inputs, each under the words for it, as in `{"the text": "Hi"}`. */
  constructor(result, read, onFold) {
    this.read = read;
    this.node = element("details", { class: "origin", open: "" }, this.#title);
    result.replaceWith(this.node);
    this.node.append(result);
    this.node.addEventListener("toggle", () => this.node.open || onFold?.());
    for (const type of ["input", "change"]) addEventListener(type, () => this.#compare());
  }

  get inputs() {
    return this.#inputs;
  }

  /** The result in the frame is now that of `inputs`. */
  set inputs(inputs) {
    this.#inputs = inputs;
    this.foldIfOutdated();
  }

  /** While its text is only being edited, a result stays open, to be looked at. */
  foldIfOutdated() {
    this.node.open = !this.#compare();
  }

  /** Returns whether the result is outdated. */
  #compare() {
    const now = this.read();
    const differs = ([name, value]) => value !== undefined && value !== now[name];
    const changed = Object.entries(this.#inputs).filter(differs).map(([name]) => name);
    const isOutdated = changed.length > 0;
    this.#title.textContent = isOutdated ? `Earlier result, from before ${AND.format(changed)} changed` : "";
    this.#title.hidden = !isOutdated;
    this.node.classList.toggle("outdated", isOutdated);
    this.node.open ||= !isOutdated;
    return isOutdated;
  }
}
