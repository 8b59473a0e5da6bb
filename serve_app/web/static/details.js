// The panel that shows one token's distribution. Hovering previews a token; focus pins it.

import { bar, button, element, figures, percent, spelledOut } from "./dom.js";
import { logprobOf, nameOf, textOf } from "./entries.js";

const STAGES = {
  before: "Before sampling: the model's own distribution",
  after: "After sampling: with temperature and truncation",
};
const PICKED = "You picked this token. The sampler did not draw it.";
const UNSCORED = "Nothing comes before this token, so it has no probability.";
const DOUBLE_TAP_MS = 400;

export class Details {
  stage = "before";
  #shown = null;
  #pinned = null;
  #matching = [];
  #next = button("", () => this.#pinned.text.visitNextSurprise());
  #panel = element("div", { class: "panel" });

  constructor(node, hint) {
    this.node = node;
    this.hint = hint;
    // On a phone the panel is a sheet, and these stand above it.
    const close = button("Close", () => this.clear(), { class: "close" });
    node.append(element("div", { class: "sheet-buttons" }, this.#next, close), this.#panel);
    node.addEventListener("keydown", (event) => this.#onKey(event));
    this.clear();
  }

  clear() {
    this.pin(null);
  }

  pin(cell) {
    this.#pinned = cell;
    this.node.classList.toggle("pinned", Boolean(cell));
    this.show(cell);
  }

  isPinned(cell) {
    return cell === this.#pinned;
  }

  showPinned() {
    if (this.#pinned) this.show(this.#pinned);
  }

  focusAlternatives() {
    this.showPinned();
    this.node.querySelector("button.alternative")?.focus();
  }

  show(cell) {
    if (cell && cell === this.#shown) return;
    this.#shown?.node.classList.remove("shown");
    for (const { node } of this.#matching) node.classList.remove("matching");
    this.#shown = cell;
    this.#matching = cell?.text.pair?.matching(cell) ?? [];
    cell?.node.classList.add("shown");
    for (const { node } of this.#matching) node.classList.add("matching");
    this.repaint();
    this.#panel.scrollTop = 0;
  }

  repaint() {
    const cell = this.#shown;
    if (!cell) return this.#panel.replaceChildren(element("p", { class: "note" }, this.hint));
    const { pair } = cell.text;
    this.#next.textContent = pair ? "Next largest" : "Next surprise";
    const titled = pair?.namedCells(cell) ?? [[STAGES[this.stage], cell]];
    const parts = titled.flatMap(([title, own]) => [element("p", { class: "note stage" }, title), ...this.#cell(own)]);
    this.#panel.replaceChildren(...(pair ? [pair.describe(cell)] : []), ...parts);
  }

  #onKey(event) {
    if (event.key === "Escape") return this.#pinned?.node.focus();
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const buttons = [...this.node.querySelectorAll("button.alternative")];
    if (!step || !buttons.includes(event.target)) return;
    event.preventDefault();
    buttons[buttons.indexOf(event.target) + step]?.focus();
  }

  #cell(cell) {
    if (cell.entries[0].logprob === null) return [element("p", { class: "note" }, UNSCORED)];
    const parts = cell.entries.map((entry, piece) => this.#token(entry, cell, piece));
    if (parts.length === 1) return parts;
    const together = percent(Math.exp(logprobOf(cell.entries, this.stage)));
    const words = ` is ${parts.length} tokens, together ${together}.`;
    return [element("p", { class: "pieces" }, spelledOut(textOf(cell.entries)), words), ...parts];
  }

  #token(entry, cell, piece) {
    const after = this.stage === "after";
    const probability = percent(Math.exp(logprobOf([entry], this.stage)));
    const model = {
      Logprob: entry.logprob.toFixed(3),
      Rank: entry.rank.toLocaleString("en"),
      Entropy: `${entry.entropy.toFixed(2)} nats`,
    };
    const { onChoose, samplerOf } = cell.text;
    const draw = entry.chosen ? "What the sampler would have drawn from" : "What the sampler drew from";
    const heading = after ? `${draw}, at ${samplerOf(cell.start + piece)}` : "The model's likeliest tokens";
    const choose = onChoose && ((alternative) => onChoose(cell.start + piece, alternative));
    return element(
      "article",
      {},
      element("h2", {}, spelledOut(nameOf(entry)), element("span", {}, probability)),
      ...(entry.chosen ? [element("p", { class: "picked" }, PICKED)] : []),
      ...(after ? [element("h3", {}, "Before sampling it had")] : []),
      figures(model),
      ...(entry.top_logprobs.length
        ? [
            element("h3", {}, heading),
            element("ol", { class: "alternatives" }, ...rows(entry, after, choose)),
          ]
        : [element("p", { class: "note" }, "The browser had no room to keep the alternatives.")]),
    );
  }
}

// A tap on one of these moves or replaces what is under the finger. The second of a double tap
// would then press what has come there, such as an alternative, and start a branch.
let lastShift = -Infinity;
addEventListener(
  "click",
  (event) => {
    const isQuick = event.pointerType !== "mouse" && event.timeStamp - lastShift < DOUBLE_TAP_MS;
    const isSecond = event.detail > 1 ? lastShift > -Infinity : event.detail === 1 && isQuick; // a key's is 0
    if (isSecond) {
      event.preventDefault();
      event.stopPropagation();
    } else {
      const shifts = event.target.closest(".token, .alternative, .close, .status, .primary");
      lastShift = shifts ? event.timeStamp : -Infinity;
    }
  },
  { capture: true },
);

function rows(entry, after, choose) {
  const listed = after ? entry.top_probs : entry.top_logprobs;
  const isOwn = (other, place) => (after ? other.id === entry.id : place + 1 === entry.rank);
  const row = (alternative, own) => {
    const probability = after ? alternative.prob : Math.exp(alternative.logprob);
    const parts = [spelledOut(nameOf(alternative)), bar(probability), percent(probability)];
    const attributes = { class: own ? "alternative own" : "alternative" };
    const node = element(choose ? "button" : "div", attributes, ...parts);
    if (choose) node.addEventListener("click", () => choose(alternative));
    return element("li", {}, node);
  };
  const items = listed.map((other, place) => row(other, isOwn(other, place)));
  if (!listed.some(isOwn)) items.push(row(entry, true));
  if (!after) {
    const { size, mass } = entry.nucleus;
    const tokens = size === 1 ? "1 token" : `${size.toLocaleString("en")} tokens`;
    const words = `Nucleus ends after ${tokens} (${percent(mass)})`;
    const place = size <= listed.length ? size : listed.length + Number(entry.in_top_p);
    items.splice(place, 0, element("li", { class: "nucleus" }, words));
  }
  return items;
}
