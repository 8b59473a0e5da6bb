// Scores a text of any length, in the sliding windows of `logprobe score`.

import { ALTERNATIVES, differ, slim, textOf, VIEWS } from "./entries.js";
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
    onWindow(place + 1, requests.length);
    const answer = await call(asked, signal);
    checkSameModel((fingerprint ??= answer.system_fingerprint), answer);
    for (const entry of answer.data[0].choices[0].tokens) entries.push(slim(entry));
  }
  entries.forEach((entry, place) => (entry.offset = pieces[place]?.byte_offset));
  const isAltered = differ(text, textOf(entries));
  return { model, fingerprint, start: start?.token, entries, requests, size, isAltered };
}

/** The entry of the token from which the server starts an empty prompt. */
export async function startToken(model, signal) {
  const empty = { model, prompt: "", echo: true, max_tokens: 0, token_details: true };
  const reply = await call(request("v1/completions", { ...empty, add_special_tokens: false }), signal);
  return reply.choices[0].logprobs.content[0];
}
