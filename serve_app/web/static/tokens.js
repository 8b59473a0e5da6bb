// A text as tinted tokens, which the pointer and the arrow keys can visit.

import { element, percent } from "./dom.js";
import { continuesCharacter, logprobOf, textOf } from "./entries.js";

// One hue that only gains strength, so the scale reads the same without colour vision.
const DECADES = 5;

function tint(node, logprob) {
  node.style.setProperty("--surprise", Math.min(1, -logprob / Math.LN10 / DECADES));
}

export function legend() {
  const steps = ["100%", "10%", "1%", "0.1%", "0.01%", "≤0.001%"].map((label, decade) => {
    const step = element("span", { class: "tinted" }, label);
    tint(step, -decade * Math.LN10);
    return step;
  });
  return element("p", { class: "legend" }, "Probability", element("span", {}, ...steps));
}

export class TokenText {
  entries = [];
  node = element("div", {
    class: "tokens",
    dir: "auto",
    role: "group",
    "aria-label": "Tokens",
    "aria-live": "off", // or a screen reader would announce every token's probability
  });
  // A cell is one token, or the tokens that make one character: {text, node, start, entries}.
  #cells = [];

  /** `onChoose(position, alternative)`, if given, makes the alternatives clickable. */
  constructor(details, onChoose = null) {
    this.details = details;
    this.onChoose = onChoose;
    this.node.addEventListener("pointerleave", () => details.showPinned());
  }

  push(entry) {
    let cell = this.#cells.at(-1);
    if (!cell || !continuesCharacter(cell.entries, entry)) cell = this.#addCell();
    cell.entries.push(entry);
    this.entries.push(entry);
    this.#paint(cell);
  }

  /** Keep the first `count` tokens. */
  truncate(count) {
    const kept = this.entries.slice(0, count);
    this.entries = [];
    this.#cells = [];
    this.node.replaceChildren();
    for (const entry of kept) this.push(entry);
  }

  repaint() {
    for (const cell of this.#cells) this.#paint(cell);
  }

  cellAt(position) {
    return this.#cells.findLast((cell) => cell.start <= position);
  }

  #addCell() {
    const place = this.#cells.length;
    const tabindex = place ? -1 : 0; // Tab visits one token of a text
    const node = element("span", { class: "token tinted", role: "button", tabindex });
    const cell = { text: this, node, start: this.entries.length, entries: [] };
    // Not on entering: text that scrolls or streams under a resting pointer is not pointed at.
    node.addEventListener("pointermove", (event) => {
      if (event.pointerType !== "touch") this.details.show(cell);
    });
    node.addEventListener("focus", () => {
      this.node.querySelector('[tabindex="0"]').tabIndex = -1;
      node.tabIndex = 0;
      // A pointer pins on its click: sooner, a sheet of details could open under it.
      if (node.matches(":focus-visible")) this.details.pin(cell);
    });
    node.addEventListener("click", () => {
      this.details.pin(cell);
      node.scrollIntoView({ block: "nearest" });
    });
    node.addEventListener("keydown", (event) => this.#onKey(event, place));
    this.#cells.push(cell);
    this.node.append(node);
    return cell;
  }

  #paint({ node, entries }) {
    const text = textOf(entries);
    const logprob = logprobOf(entries, this.details.stage);
    node.textContent = text;
    node.classList.toggle("line-break", text.startsWith("\n"));
    node.classList.toggle("chosen", entries.some((entry) => entry.chosen));
    node.setAttribute("aria-label", `${text}, ${percent(Math.exp(logprob))}`);
    tint(node, logprob);
  }

  #onKey(event, place) {
    const last = this.#cells.length - 1;
    const target = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: last }[event.key];
    if (event.altKey) return; // the browser's back and forward
    if (target !== undefined) this.#cells[target]?.node.focus();
    else if (event.key === "Enter" || event.key === " ") this.details.focusAlternatives();
    else if (event.key === "Escape") this.details.clear();
    else return;
    event.preventDefault();
  }
}
