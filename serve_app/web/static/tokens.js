// A text as tinted tokens, which the pointer and the arrow keys can visit.

import { button, element, percent } from "./dom.js";
import { continuesCharacter, logprobOf, textOf } from "./entries.js";

// One hue that only gains strength, so the scale reads the same without colour vision.
const DECADES = 5;

const tintOf = (logprob) => ({ strength: -logprob / Math.LN10 / DECADES });

function paint(node, { strength, isAhead = false }) {
  node.style.setProperty("--surprise", Math.min(1, Math.max(0, strength || 0)));
  node.classList.toggle("ahead", isAhead);
}

/** A legend. `tintAt(step)` gives the tint of each label in turn. */
export function scale(title, labels, tintAt) {
  const steps = labels.map((label) => element("span", { class: "tinted" }, label));
  steps.forEach((node, step) => paint(node, tintAt(step)));
  return element("p", { class: "legend" }, title, element("span", {}, ...steps));
}

export function legend() {
  const labels = ["100%", "10%", "1%", "0.1%", "0.01%", "≤0.001%"];
  return scale("Probability", labels, (step) => tintOf(-step * Math.LN10));
}

/** The key N presses the one of these that was last used, or else the view's last. */
export function surpriseButton(text, label = "Next most surprising") {
  return button(label, () => text.visitNextSurprise(), { class: "surprise", "aria-keyshortcuts": "N" });
}

addEventListener("keydown", (event) => {
  const isPlain = !(event.ctrlKey || event.metaKey || event.altKey);
  if (!isPlain || event.key?.toLowerCase() !== "n") return;
  if (event.target.matches("textarea, select, input:not([type=radio], [type=checkbox])")) return;
  const scope = event.target.closest(".card") ?? document.querySelector("section:not([hidden])");
  [...scope.querySelectorAll(".surprise")].findLast((node) => node.checkVisibility())?.click();
});

const SPACE = 0x20;
const REGIONS = { content: "answer", reasoning: "reasoning", tool_call: "tool call" };

export class TokenText {
  entries = [];
  node = element("div", {
    class: "tokens",
    role: "group",
    "aria-label": "Tokens",
    "aria-live": "off", // or a screen reader would announce every token's probability
  });
  // A cell is one token, or the tokens that make one character: {text, node, start, entries}.
  cells = [];
  #region = "content,";
  #led = null;

  /** `onChoose(position, alternative)` makes the alternatives clickable, and `samplerOf(position)`
   * names the settings of a draw. `start` is a start token. A text of a `Pair` is tinted by it. */
  constructor(details, entries, { onChoose, samplerOf, start, pair } = {}) {
    this.details = details;
    this.onChoose = onChoose;
    this.samplerOf = samplerOf;
    this.pair = pair;
    this.node.addEventListener("pointerleave", () => details.showPinned());
    if (start) this.node.append(element("span", { class: "start", title: "Start token" }, start));
    for (const entry of entries) this.push(entry);
  }

  push(entry) {
    let cell = this.cells.at(-1);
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
    this.#led = null; // the order of the stops follows the tint
    for (const cell of this.cells) this.#paint(cell);
  }

  visit(position) {
    this.#go(this.cells.findLast((cell) => cell.start <= position));
  }

  /** The most surprising token, or the next after the one that this has led to. In a pair it is
   * where the models are furthest apart, with one stop for a stretch. */
  visitNextSurprise() {
    const surprise = (cell) => this.pair?.distanceAt(cell) ?? -logprobOf(cell.entries, this.details.stage);
    const groups = Map.groupBy(this.cells, (cell) => this.pair?.groupOf(cell) ?? cell);
    const stops = [...groups.values()].map(([cell]) => ({ cell, size: surprise(cell) }));
    const order = stops.filter(({ size }) => !Number.isNaN(size)).sort((a, b) => Math.sign(b.size - a.size) || 0);
    const place = this.details.isPinned(this.#led) ? order.findIndex(({ cell }) => cell === this.#led) + 1 : 0;
    this.#led = order[place % order.length]?.cell;
    if (this.#led) this.visit(this.#led.start);
  }

  #markRegion({ region, tool_call_index }) {
    const own = [region, tool_call_index].join();
    if (!(region in REGIONS) || own === this.#region) return;
    this.#region = own;
    this.node.append(element("span", { class: "region" }, REGIONS[region]));
  }

  #addCell() {
    const place = this.cells.length;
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
    this.cells.push(cell);
    this.node.append(node);
    return cell;
  }

  #paint(cell) {
    const { node, entries } = cell;
    const text = textOf(entries);
    const logprob = logprobOf(entries, this.details.stage);
    node.textContent = text;
    node.classList.toggle("whole", /^ .{0,20}$/u.test(text)); // or its space would stay behind
    node.classList.toggle("line-break", text.startsWith("\n"));
    const isPicked = entries.some((entry) => entry.chosen);
    node.classList.toggle("chosen", isPicked);
    const { region } = entries[0];
    const tint = this.pair?.tintOf(cell) ?? tintOf(logprob);
    const isScored = !Number.isNaN(logprob);
    if (region) node.dataset.region = region;
    node.classList.toggle("unscored", Number.isNaN(tint.strength));
    const chance = isScored ? percent(Math.exp(logprob)) : "unscored";
    node.setAttribute("aria-label", `${text}, ${chance}${isPicked ? ", picked by you" : ""}`);
    paint(node, tint);
  }

  #onKey(event, place) {
    if (event.altKey) return; // the browser's back and forward
    const target = {
      ArrowLeft: () => this.cells[place - 1],
      ArrowRight: () => this.cells[place + 1],
      ArrowUp: () => this.#nearestInLine(place, -1),
      ArrowDown: () => this.#nearestInLine(place, 1),
      Home: () => this.cells[0],
      End: () => this.cells.at(-1),
    }[event.key];
    if (target) this.#go(target());
    else if (event.key === "Enter" || event.key === " ") this.details.focusAlternatives();
    else if (event.key === "Escape") this.details.clear();
    else return;
    event.preventDefault();
  }

  #go(cell) {
    if (!cell) return;
    cell.node.focus();
    this.details.pin(cell);
    cell.node.scrollIntoView({ block: "nearest" });
  }

  /** The cell right above (`step` is -1) or below (1) the one at `place`. One counts where it begins. */
  #nearestInLine(place, step) {
    const boxAt = (other) => this.cells[other].node.getClientRects()[0];
    const isSameLine = (first, second) => Math.abs(first.top - second.top) < Math.min(first.height, second.height) / 2;
    const own = boxAt(place);
    const gap = ({ box }) => Math.abs(box.left + box.right - own.left - own.right);
    const line = [];
    for (let other = place + step; this.cells[other]; other += step) {
      const box = boxAt(other);
      if (line.length && !isSameLine(box, line[0].box)) break;
      if (!isSameLine(box, own)) line.push({ box, cell: this.cells[other] });
    }
    return line.sort((a, b) => gap(a) - gap(b))[0]?.cell;
  }
}
