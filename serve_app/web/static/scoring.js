// Scores a text of any length, in the sliding windows of `logprobe score`.

import { ALTERNATIVES, isContinuation, logprobOf, slim, textOf, VIEWS } from "./entries.js";
import { call, checkSameModel, request } from "./server.js";

/** ids[start:end] are scored after the start token, if there is one, and ids[first:start]. */
function* windows(count, size, hasStart) {
  const room = size - hasStart;
  let [start, end] = [1 - hasStart, Math.min(count, room)];
  while (start < count) {
    yield [Math.max(0, end - room), start, end];
    [start, end] = [end, Math.min(count, end + Math.floor(size / 2))];
  }
}

/** Each entry gets `offset`, its first byte's place in the text. */
export async function score(model, text, { hasStart, nucleus }, signal, onWindow) {
  const asText = { model, prompt: text, add_special_tokens: false, return_offsets: true };
  const { tokens, pieces, max_model_len: size } = await call(request("tokenize", asText), signal);
  const start = hasStart ? await startToken(model, signal) : null;
  const requests = [...windows(tokens.length, size, Number(hasStart))].map(([first, from, end]) =>
    request("v1/choices", {
      model,
      prompt: [...(start ? [start.id] : []), ...tokens.slice(first, from)],
      choices: [tokens.slice(from, end)],
      top_logprobs: ALTERNATIVES,
      nucleus_p: nucleus,
      ...VIEWS,
    }),
  );
  const entries = hasStart ? [] : [{ ...pieces[0], logprob: null }];
  let fingerprint;
  for (const [place, asked] of requests.entries()) {
    if (requests.length > 1) onWindow(place + 1, requests.length);
    const answer = await call(asked, signal);
    checkSameModel((fingerprint ??= answer.system_fingerprint), answer);
    model = answer.model; // none is chosen until the server has listed its models
    for (const entry of answer.data[0].choices[0].tokens) entries.push(slim(entry));
  }
  entries.forEach((entry, place) => (entry.offset = pieces[place]?.byte_offset));
  return { model, start: start?.token, entries, requests, size, isAltered: differ(text, textOf(entries)) };
}

/** The entry of the token from which the server starts an empty prompt. */
export async function startToken(model, signal) {
  const empty = { model, prompt: "", echo: true, max_tokens: 0, token_details: true };
  const reply = await call(request("v1/completions", { ...empty, add_special_tokens: false }), signal);
  return reply.choices[0].logprobs.content[0];
}

/** Whether two texts differ by more than SentencePiece's added spaces and Unicode's normal forms. */
function differ(...texts) {
  const [first, second] = texts.map((text) => text.normalize("NFKC").replaceAll(" ", ""));
  return first !== second;
}

/** Gives each entry its model's `lead` in logprob, over the shortest stretch of whole characters
 * that both cut alike. It is null where the two did not score the same text. */
export function compare(left, right) {
  const cuts = new Set(cutsOf(left));
  const shared = new Set(cutsOf(right).filter((offset) => cuts.has(offset)));
  const stretches = [left, right].map((entries) => {
    let start = 0;
    return Map.groupBy(entries, ({ offset }) => (start = shared.has(offset) ? offset : start));
  });
  for (const [start, own] of stretches[0]) {
    const other = stretches[1].get(start);
    const lead = logprobOf(own) - logprobOf(other);
    const isFair = !Number.isNaN(lead) && !differ(textOf(own), textOf(other));
    for (const entry of own) entry.lead = isFair ? lead : null;
    for (const entry of other) entry.lead = isFair ? -lead : null;
  }
}

/** The places where one token ends with a character and the next begins with another. */
function cutsOf(entries) {
  const isCut = ({ offset, bytes }, place) =>
    place > 0 && offset > entries[place - 1].offset && !isContinuation(bytes[0]);
  return entries.filter(isCut).map(({ offset }) => offset);
}
