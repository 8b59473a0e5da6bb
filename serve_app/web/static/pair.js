// Two models' scores of one text: where they differ, and by how much.

import { element, figures, percent, spelledOut } from "./dom.js";
import { differ, isContinuation, logprobOf, textOf } from "./entries.js";
import { scale } from "./tokens.js";

const UNCOMPARED = "This stretch is not compared: a model leaves some of it unscored, or reads other text.";
const LEAST_DIVERGENCE = 1e-4; // that is tinted
const DIVERGENCE_DECADES = 5;
const LEAD_DECADES = 2;

export class Pair {
  /** What tints the tokens and orders the stops: "difference" or "divergence". */
  measure = "difference";
  /** Each side's `TokenText`, once it is drawn. */
  texts = [];
  #places = new Map(); // entry -> {side, stretch}

  /** `divergence` is what `boundDivergence` gave. */
  constructor(sides, divergence) {
    this.models = sides.map(({ model }) => model);
    this.divergence = divergence;
    for (const stretch of stretches(...sides.map(({ entries }) => entries))) {
      stretch.sides.forEach((entries, side) => entries.forEach((entry) => this.#places.set(entry, { side, stretch })));
    }
  }

  /** What makes one stop on the way through the largest: a stretch, or a single cell. */
  groupOf(cell) {
    return this.measure === "divergence" ? cell : this.#placeOf(cell).stretch;
  }

  /** How far the models are apart at a cell; NaN where they are not compared. */
  distanceAt(cell) {
    return this.measure === "divergence" ? Math.max(...this.#boundsAt(cell)) : Math.abs(this.#leadAt(cell));
  }

  /** A cell's tint from 0 to 1, or NaN, and whether it takes the hue of the model that is ahead. */
  tintOf(cell) {
    return this.measure === "divergence" ? tintOfDivergence(this.distanceAt(cell)) : tintOfLead(this.#leadAt(cell));
  }

  /** The cells of a cell's stretch, on both sides. */
  matching(cell) {
    const { stretch } = this.#placeOf(cell);
    return this.texts.flatMap(({ cells }) => cells.filter((other) => this.#placeOf(other).stretch === stretch));
  }

  /** The cell and, where both models have the same tokens, the other's; each with its model's name. */
  namedCells(cell) {
    const { side } = this.#placeOf(cell);
    const twin = this.divergence?.bounds && this.texts[1 - side].cells.find(({ start }) => start === cell.start);
    return [[this.models[side], cell], ...(twin ? [[this.models[1 - side], twin]] : [])];
  }

  /** Both models' figures for a cell. */
  describe(cell) {
    const { side, stretch } = this.#placeOf(cell);
    const row = (entries, own) => {
      const logprob = logprobOf(entries);
      const values = Number.isNaN(logprob) ? ["unscored", ""] : [percent(Math.exp(logprob)), logprob.toFixed(3)];
      const name = element("th", { scope: "row" }, this.models[own], " ", spelledOut(textOf(entries)));
      return element("tr", own === side ? { class: "best" } : {}, name, ...values.map((text) => element("td", {}, text)));
    };
    const headings = ["Model", "Probability", "Logprob"].map((name) => element("th", { scope: "col" }, name));
    const table = element(
      "table",
      {},
      element("thead", {}, element("tr", {}, ...headings)),
      element("tbody", {}, ...stretch.sides.map(row)),
    );
    const [lead, bounds] = [this.#leadAt(cell), this.#boundsAt(cell)];
    const values = {
      ...(!Number.isNaN(lead) && { "Difference in logprob": lead.toFixed(3) }),
      ...(!bounds.some(Number.isNaN) && { "KL divergence, at least": `${bounds.map(roundedDown).join(", ")} nats` }),
    };
    const note = Number.isNaN(lead) ? [element("p", { class: "note" }, UNCOMPARED)] : [];
    return element("div", { class: "comparison" }, table, figures(values), ...note);
  }

  legend() {
    if (this.measure === "divergence") {
      const labels = ["≤0.0001", "0.001", "0.01", "0.1", "1", "≥10"];
      return scale("KL divergence, at least", labels, (step) => tintOfDivergence(LEAST_DIVERGENCE * 10 ** step));
    }
    const labels = ["÷100", "÷10", "the same", "×10", "×100"];
    return scale("Probability beside the other's", labels, (step) => tintOfLead((step - LEAD_DECADES) * Math.LN10));
  }

  /** The divergence over the whole text and what it means, or why there is none. */
  summary() {
    const { bounds, likeliest, reason } = this.divergence ?? {};
    if (!bounds) return reason ? [element("p", { class: "note" }, `There is no KL divergence: ${reason}`)] : [];
    const scored = bounds.filter((bound) => bound !== null);
    const totals = figures({
      "Mean KL, at least": roundedDown(scored.reduce((sum, bound) => sum + bound) / scored.length),
      "Largest KL, at least": roundedDown(scored.reduce((most, bound) => Math.max(most, bound))),
    });
    const [base, other] = this.models;
    const meaning =
      `These are lower bounds on the KL divergence from ${base} to ${other}, in nats. They take the first model's ` +
      `${likeliest} likeliest tokens one by one, and all others as one. logprobe compare gives the exact values.`;
    return [totals, element("p", { class: "note" }, meaning)];
  }

  #placeOf(cell) {
    return this.#places.get(cell.entries[0]);
  }

  /** The logprob of a cell's stretch under its own model, less that under the other. */
  #leadAt(cell) {
    const { side, stretch } = this.#placeOf(cell);
    return side ? -stretch.lead : stretch.lead;
  }

  #boundsAt({ start, entries }) {
    return entries.map((_, piece) => this.divergence?.bounds?.[start + piece] ?? NaN);
  }
}

/** Two hues: one where this model gives a stretch more than the other does, one where less. */
const tintOfLead = (lead) => ({ strength: Math.abs(lead) / Math.LN10 / LEAD_DECADES, isAhead: lead > 0 });
const tintOfDivergence = (nats) => ({ strength: Math.log10(nats / LEAST_DIVERGENCE) / DIVERGENCE_DECADES });

/** To three digits, so that it is still a lower bound. */
function roundedDown(bound) {
  if (bound < 1e-6) return "0";
  const unit = 10 ** (Math.floor(Math.log10(bound)) - 2);
  return (Math.floor(bound / unit) * unit).toPrecision(3);
}

/** The shortest stretches of whole characters that both cut alike, each as {sides, lead}. The
 * `lead` is the left's in logprob, and NaN where the two did not score the same text. */
function stretches(left, right) {
  const cuts = new Set(cutsOf(left));
  const shared = new Set(cutsOf(right).filter((offset) => cuts.has(offset)));
  const [lefts, rights] = [left, right].map((entries) => {
    let start = 0;
    return Map.groupBy(entries, ({ offset }) => (start = shared.has(offset) ? offset : start));
  });
  return [...lefts].map(([start, own]) => {
    const other = rights.get(start);
    const lead = differ(textOf(own), textOf(other)) ? NaN : logprobOf(own) - logprobOf(other);
    return { sides: [own, other], lead };
  });
}

/** The places where one token ends with a character and the next begins with another. */
function cutsOf(entries) {
  const isCut = ({ offset, bytes }, place) =>
    place > 0 && offset > entries[place - 1].offset && !isContinuation(bytes[0]);
  return entries.filter(isCut).map(({ offset }) => offset);
}
