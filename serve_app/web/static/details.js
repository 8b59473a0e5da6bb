// The panel that shows one token's distribution. Hovering previews a token; focus pins it.

import { bar, button, element, figures, percent, spelledOut } from "./dom.js";
import { logprobOf, nameOf, textOf } from "./entries.js";

const STAGES = {
  before: "Before sampling: the model's own distribution",
  after: "After sampling: with temperature and truncation",
};
const PICKED = "You picked this token. The sampler did not draw it.";
const UNCOMPARED = "This stretch is not compared: a model leaves some of it unscored, or reads other text.";

export class Details {
  stage = "before";
  #shown = null;
  #pinned = null;

  constructor(node, hint) {
    this.node = node;
    this.hint = hint;
    node.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.#pinned?.node.focus();
    });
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
    this.#shown = cell;
    cell?.node.classList.add("shown");
    this.repaint();
  }

  repaint() {
    const cell = this.#shown;
    if (!cell) return this.node.replaceChildren(element("p", { class: "note" }, this.hint));
    const close = button("Close", () => this.clear(), { class: "close" });
    if (cell.entries[0].logprob === null) {
      const words = "Nothing comes before this token, so it has no probability.";
      return this.node.replaceChildren(close, element("p", { class: "note" }, words));
    }
    const parts = cell.entries.map((entry, piece) => this.#token(entry, cell, piece));
    if (parts.length > 1) {
      const together = percent(Math.exp(logprobOf(cell.entries, this.stage)));
      const words = ` is ${parts.length} tokens, together ${together}.`;
      parts.unshift(element("p", { class: "pieces" }, spelledOut(textOf(cell.entries)), words));
    }
    const stage = element("p", { class: "note stage" }, STAGES[this.stage]);
    this.node.replaceChildren(close, stage, ...parts, ...comparison(cell.entries[0].lead));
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
        : [element("p", { class: "note" }, "This tab had no room to keep the alternatives.")]),
    );
  }
}

function comparison(lead) {
  if (lead === undefined) return [];
  if (lead === null) return [element("p", { class: "note lead" }, UNCOMPARED)];
  const words = `Logprob of this stretch of text, less the other model's: ${lead.toFixed(3)}`;
  return [element("p", { class: "note lead" }, words)];
}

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
