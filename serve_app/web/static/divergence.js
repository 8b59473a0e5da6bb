// A lower bound on the KL divergence between two models' predictions for each token of a text.
// The exact value needs both whole distributions, which no route gives. Merging outcomes can only
// lower a divergence, so all but the first model's likeliest tokens are taken as one.

import { call, checkSameModel, request } from "./server.js";

const LIKELIEST = 64;
// The merged outcome's probability is 1 less a sum of float32 values. Adding this to both models'
// lowers its term, and keeps a rounding error from passing for a large ratio.
const ROUNDING = 1e-5;

/** `base` and `other` are what `score` gave. Returns {bounds, likeliest}, with a bound for each
 * entry and null for an unscored one; or {reason}, where there can be none. */
export async function boundDivergence(base, other, signal) {
  const idsOf = ({ entries }) => entries.map(({ id }) => id).join();
  const unlike = { reason: "the two models do not have the same tokens." };
  if (idsOf(base) !== idsOf(other)) return unlike;
  try {
    const best = await columns(base, () => [{ top_k: LIKELIEST }], signal);
    const ids = best.flatMap(({ top_ids }) => top_ids);
    if (!(await spellAlike([base, other], [...new Set(ids.flat())], signal))) return unlike;
    const watched = await columns(other, (from, to) => [{}, { watch_ids: ids.slice(from, to) }], signal);
    const others = watched.flatMap(({ watched_logprobs }) => watched_logprobs);
    const rows = best.flatMap(({ top_logprobs }) => top_logprobs);
    const bounds = rows.map((row, place) => bound(row, others.slice(place * LIKELIEST, (place + 1) * LIKELIEST)));
    return { bounds: bounds.length < base.entries.length ? [null, ...bounds] : bounds, likeliest: LIKELIEST };
  } catch (error) {
    if (![400, 413].includes(error.status)) throw error;
    return { reason: "it needs more than the server's limits allow." };
  }
}

/** Scores a side's windows again. `fields(from, to)` gives those of the body and of the sequence,
 * for the window that holds these of the scored tokens. */
async function columns({ model, fingerprint, requests }, fields, signal) {
  const answers = [];
  let from = 0;
  for (const { body } of requests) {
    const [prompt, [scored]] = [body.prompt, body.choices];
    const [common, own] = fields(from, (from += scored.length));
    const sequences = [{ ids: [...prompt, ...scored], start: prompt.length, ...own }];
    answers.push(await call(request("v1/logprobs", { model, sequences, ...common }), signal));
    checkSameModel(fingerprint, answers.at(-1));
  }
  return answers;
}

/** Whether these ids stand for the same bytes in both models. One may not have them at all. */
async function spellAlike(sides, tokens, signal) {
  const spell = async ({ model }) => {
    const { pieces } = await call(request("detokenize", { model, tokens, return_pieces: true }), signal);
    return pieces.map(({ bytes }) => bytes).join(";");
  };
  try {
    const [first, second] = await Promise.all(sides.map(spell));
    return first === second;
  } catch (error) {
    if (error.status === 400) return false;
    throw error;
  }
}

/** The sum of p log(p / q) - p + q. Over all outcomes that is the divergence, and no term is negative. */
function bound(logprobs, otherLogprobs) {
  const term = (logP, logQ) => Math.max(0, Math.exp(logP) * (logP - logQ - 1) + Math.exp(logQ));
  const rest = (values) => Math.log(Math.max(0, values.reduce((left, value) => left - Math.exp(value), 1)) + ROUNDING);
  const merged = term(rest(logprobs), rest(otherLogprobs));
  return logprobs.reduce((sum, logprob, place) => sum + term(logprob, otherLogprobs[place]), merged);
}
