// Scores a text of any length, in the sliding windows of `logprobe score`.

import { ALTERNATIVES, slim, VIEWS } from "./entries.js";
import { call, request } from "./server.js";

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
  for (const [place, asked] of requests.entries()) {
    if (requests.length > 1) onWindow(place + 1, requests.length);
    for (const entry of (await call(asked, signal)).data[0].choices[0].tokens) {
      entries.push(slim(entry));
    }
  }
  entries.forEach((entry, place) => (entry.offset = pieces[place]?.byte_offset));
  return { model, start: start?.token, entries, requests, size };
}

/** The server starts an empty prompt from it. */
async function startToken(model, signal) {
  const empty = { model, prompt: "", echo: true, max_tokens: 0, token_details: true };
  const reply = await call(request("v1/completions", { ...empty, add_special_tokens: false }), signal);
  return reply.choices[0].logprobs.content[0];
}

/** Gives each entry its model's `lead` in logprob, over the shortest stretch that both cut alike. */
export function compare(left, right) {
  const cuts = new Set(left.map((entry) => entry.offset));
  const shared = new Set(right.map((entry) => entry.offset).filter((offset) => cuts.has(offset)));
  const stretches = [left, right].map((entries) => {
    let start = 0;
    return Map.groupBy(entries, ({ offset }) => (start = shared.has(offset) ? offset : start));
  });
  const sum = (entries) => entries.reduce((total, entry) => total + (entry.logprob ?? NaN), 0);
  for (const [start, own] of stretches[0]) {
    const other = stretches[1].get(start);
    const lead = sum(own) - sum(other);
    if (Number.isNaN(lead)) for (const entry of [...own, ...other]) entry.lead = null;
    else {
      for (const entry of own) entry.lead = lead;
      for (const entry of other) entry.lead = -lead;
    }
  }
}
