// A text as tinted tokens, which the pointer and the arrow keys can visit.

import { element, percent } from "./dom.js";
import { continuesCharacter, logprobOf, textOf } from "./entries.js";

// One hue that only gains strength, so the scale reads the same without colour vision.
const DECADES = 5;
const LEAD_DECADES = 2;

function tint(node, logprob) {
  node.style.setProperty("--surprise", Math.min(1, -logprob / Math.LN10 / DECADES));
}

/** Two hues: one where this model gives a stretch more than the other does, one where less. */
function tintLead(node, lead) {
  node.classList.toggle("ahead", lead > 0);
  tint(node, (-Math.abs(lead) * DECADES) / LEAD_DECADES);
}

function scale(title, labels, paint) {
  const steps = labels.map((label, place) => {
    const step = element("span", { class: "tinted" }, label);
    paint(step, place * Math.LN10);
    return step;
  });
  return element("p", { class: "legend" }, title, element("span", {}, ...steps));
}

export function legend() {
  const labels = ["100%", "10%", "1%", "0.1%", "0.01%", "≤0.001%"];
  return scale("Probability", labels, (step, distance) => tint(step, -distance));
}

export function leadLegend() {
  const labels = ["÷100", "÷10", "the same", "×10", "×100"];
  const paint = (step, distance) => tintLead(step, distance - LEAD_DECADES * Math.LN10);
  return scale("Probability beside the other's", labels, paint);
}

const SPACE = 0x20;
const REGIONS = { content: "answer", reasoning: "reasoning", tool_call: "tool call" };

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
  #region = "content,";
  #led = null;

  /** `onChoose(position, alternative)` makes the alternatives clickable, and `samplerOf(position)`
   * names the settings of a draw. `start` is a start token. */
  constructor(details, entries, { onChoose, samplerOf, start } = {}) {
    this.details = details;
    this.onChoose = onChoose;
    this.samplerOf = samplerOf;
    this.node.addEventListener("pointerleave", () => details.showPinned());
    if (start) this.node.append(element("span", { class: "start", title: "Start token" }, start));
    for (const entry of entries) this.push(entry);
  }

  push(entry) {
    let cell = this.#cells.at(-1);
    if (!cell || !continuesCharacter(cell.entries, entry)) {
      this.#markRegion(entry);
      if (entry.bytes[0] === SPACE) this.node.append(element("wbr"));
      cell = this.#addCell();
    }
    cell.entries.push(entry);
    this.entries.push(entry);
    this.#paint(cell);
  }

  repaint() {
    for (const cell of this.#cells) this.#paint(cell);
  }

  visit(position) {
    const cell = this.#cells.findLast((cell) => cell.start <= position);
    cell.node.focus();
    this.details.pin(cell);
    cell.node.scrollIntoView({ block: "nearest" });
  }

  /** The most surprising token, or the next after the one that this has led to. */
  visitNextSurprise() {
    const surprise = ({ entries }) =>
      Math.abs("lead" in entries[0] ? (entries[0].lead ?? NaN) : logprobOf(entries, this.details.stage));
    const scored = this.#cells.filter((cell) => !Number.isNaN(surprise(cell)));
    const order = scored.sort((a, b) => Math.sign(surprise(b) - surprise(a)) || 0);
    const place = this.details.isPinned(this.#led) ? order.indexOf(this.#led) + 1 : 0;
    this.#led = order[place % order.length];
    if (this.#led) this.visit(this.#led.start);
  }

  #markRegion({ region, tool_call_index }) {
    const own = [region, tool_call_index].join();
    if (!(region in REGIONS) || own === this.#region) return;
    this.#region = own;
    this.node.append(element("span", { class: "region" }, REGIONS[region]));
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
    node.classList.toggle("whole", /^ .{0,20}$/u.test(text)); // or its space would stay behind
    node.classList.toggle("line-break", text.startsWith("\n"));
    const isPicked = entries.some((entry) => entry.chosen);
    node.classList.toggle("chosen", isPicked);
    const { region, lead } = entries[0];
    const isScored = !Number.isNaN(logprob);
    if (region) node.dataset.region = region;
    node.classList.toggle("unscored", !isScored || lead === null);
    const chance = isScored ? percent(Math.exp(logprob)) : "unscored";
    node.setAttribute("aria-label", `${text}, ${chance}${isPicked ? ", picked by you" : ""}`);
    if (lead === undefined) tint(node, isScored ? logprob : 0);
    else tintLead(node, lead ?? 0);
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
