// Draws a scored text, or two models' side by side.

import { element, figures, radios } from "./dom.js";
import { logprobOf } from "./entries.js";
import { Pair } from "./pair.js";
import { legend, surpriseButton, TokenText } from "./tokens.js";

const ALTERED = "Its tokenizer drops or replaces some of the text. The figures are those of the tokens below.";
const MEASURES = { difference: "Difference in logprob", divergence: "KL, at least" };

/** `actions(...buttons)` gives what stands above the text. */
export function drawInspection({ sides, bytes, divergence }, details, actions) {
  const pair = sides.length > 1 ? new Pair(sides, divergence) : undefined;
  const texts = sides.map(({ entries, start }) => new TokenText(details, entries, { start, pair }));
  const columns = element("div", { class: "sides" }, ...sides.map((side, place) => column(side, texts[place], bytes)));
  if (!pair) return [element("div", { class: "card" }, ...actions(surpriseButton(texts[0])), columns, legend())];

  pair.texts = texts;
  const [next, scale] = [surpriseButton(texts[0], "Next largest difference"), element("div", {}, pair.legend())];
  const measures = radios("Tint", "measure", MEASURES);
  measures.addEventListener("change", ({ target }) => {
    pair.measure = target.value;
    next.textContent = `Next largest ${pair.measure}`;
    scale.replaceChildren(pair.legend());
    for (const text of texts) text.repaint();
  });
  const parts = [...actions(next), ...pair.summary(), ...(divergence?.bounds ? [measures] : []), columns, scale];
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
