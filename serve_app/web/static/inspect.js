// Inspect: every token of a text, tinted by its probability, or by how two models differ.

import { actions, surpriseButton } from "./actions.js";
import { Details } from "./details.js";
import { element, figures } from "./dom.js";
import { logprobOf } from "./entries.js";
import { FieldError } from "./fields.js";
import { compare, score } from "./scoring.js";
import { chosenModel } from "./server.js";
import { legend, leadLegend, TokenText } from "./tokens.js";
import { View } from "./view.js";

const ALTERED = "Its tokenizer drops or replaces some of the text. The figures are those of the tokens below.";

const view = new View("inspect", { submit, draw, inputs, onFold: () => details.clear() });
const details = new Details(
  view.root.querySelector("aside"),
  "Score a text, then point at a token to see what else the model expected there.",
);
view.restore();

function inputs() {
  const { text, start, nucleus_p, against } = view.fields;
  return {
    "the text": text.value,
    "the model": chosenModel(),
    "the comparison": against.value,
    "the start token": start.checked,
    "the nucleus": nucleus_p.value,
  };
}

async function submit(signal, given) {
  const { text, start, nucleus_p, against } = view.fields;
  const options = { hasStart: start.checked, nucleus: nucleus_p.valueAsNumber };
  const [value, progress, sides] = [text.value, element("p", { class: "note" }), []];
  view.error.after(progress);
  const onWindow = (place, count) => (progress.textContent = `Window ${place} of ${count}…`);
  try {
    for (const model of [chosenModel(), ...(against.value ? [against.value] : [])]) {
      sides.push(await score(model, value, options, signal, onWindow));
    }
  } finally {
    progress.remove();
  }
  if (sides.some(({ requests }) => !requests.length)) {
    throw new FieldError(text, "This text is too short: it has no token that can be scored.");
  }
  if (sides.length > 1) compare(...sides.map(({ entries }) => entries));
  view.show({ sides, bytes: new TextEncoder().encode(value).length }, given);
}

function draw(state) {
  details.clear();
  if (!state) return [];
  const { sides, bytes } = state;
  const texts = sides.map(({ entries, start }) => new TokenText(details, entries, { start }));
  const columns = sides.map((side, place) => column(side, texts[place], bytes));
  const isPair = sides.length > 1;
  const next = surpriseButton(texts[0], isPair ? "Next largest difference" : undefined);
  const parts = [
    ...actions(sides.flatMap(({ requests }) => requests), next),
    element("div", { class: "sides" }, ...columns),
    isPair ? leadLegend() : legend(),
  ];
  return [element("div", { class: "card" }, ...parts)];
}

function column({ model, entries, start, requests, size, isAltered }, text, bytes) {
  const scored = entries.filter((entry) => entry.logprob !== null);
  const logprob = logprobOf(scored);
  const totals = figures({
    Perplexity: Math.exp(-logprob / scored.length).toFixed(2),
    Tokens: scored.length.toLocaleString("en"),
    "Log-likelihood": logprob.toFixed(2),
    "Bits per byte": (-logprob / Math.LN2 / (bytes - scored[0].offset)).toFixed(3),
  });
  const notes = [model, start ? `after its start token ${start}` : "with the first token unscored"];
  if (requests.length > 1) {
    notes.push(`in ${requests.length} windows of ${size} tokens that slide by half`);
  }
  const warning = isAltered ? [element("p", { class: "warning" }, ALTERED)] : [];
  const note = element("div", {}, element("p", { class: "note" }, notes.join(", ")), ...warning);
  return element("div", { class: "side" }, note, totals, text.node);
}
