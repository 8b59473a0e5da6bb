// Inspect: every token of a text, tinted by its probability.

import { Details } from "./details.js";
import { element, figures } from "./dom.js";
import { ALTERNATIVES, VIEWS } from "./entries.js";
import { call, request } from "./server.js";
import { legend, TokenText } from "./tokens.js";
import { View } from "./view.js";

const view = new View("inspect", { describe, submit });
const details = new Details(
  view.root.querySelector("aside"),
  "Score a text, then point at a token to see what else the model expected there.",
);

// As the one choice after an empty prompt, the text has its first token scored too.
function describe() {
  return request("v1/choices", {
    prompt: "",
    choices: [view.fields.text.value],
    add_special_tokens: false,
    top_logprobs: ALTERNATIVES,
    nucleus_p: view.fields.nucleus_p.valueAsNumber,
    ...VIEWS,
  });
}

async function submit(signal) {
  view.result.replaceChildren();
  details.clear();
  const reply = await call(describe(), signal);
  const [{ text, logprob, tokens }] = reply.data[0].choices;
  const tinted = new TokenText(details);
  for (const entry of tokens) tinted.push(entry);
  const totals = figures({
    Perplexity: Math.exp(-logprob / tokens.length).toFixed(2),
    Tokens: tokens.length.toLocaleString("en"),
    "Log-likelihood": logprob.toFixed(2),
    "Bits per byte": (-logprob / Math.LN2 / new TextEncoder().encode(text).length).toFixed(3),
  });
  view.result.append(element("div", { class: "card" }, totals, tinted.node, legend()));
}
