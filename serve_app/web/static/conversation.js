// A chat as plain data. It is a tree, so that a branch loses nothing:
//   turn  {message, replies, current}
//   reply {entries, said, finishReason, chat, asked, next}
// `chat` is the turn's request, `asked` the one that gave the reply's end, `next` the following turn.

import { ALTERNATIVES, slim, textOf } from "./entries.js";
import { call, request, stream } from "./server.js";

export const currentReply = (turn) => turn.replies[turn.current];

/** The turns that are in sight. `root.next` is the first. */
export function path(root) {
  const turns = [];
  for (let turn = root.next; turn; turn = currentReply(turn).next) turns.push(turn);
  return turns;
}

/** The messages up to a new one. After calls it is their result. */
export function messagesAfter(reply, content) {
  if (!reply) return [{ role: "user", content }];
  const words = reply.finishReason === "stop" ? reply.entries.slice(0, -1) : reply.entries;
  const said = { role: "assistant", ...(reply.said ?? { content: textOf(words) }) };
  const results = said.tool_calls?.map(({ id }) => ({ role: "tool", tool_call_id: id, content }));
  return [...reply.chat.body.messages, said, ...(results ?? [{ role: "user", content }])];
}

export async function receive(reply, onEntry, signal) {
  for await (const { choices } of stream(reply.asked, signal)) {
    const [{ logprobs, delta, finish_reason }] = choices;
    for (const entry of (logprobs?.content ?? []).map(slim)) {
      reply.entries.push(entry);
      onEntry(entry);
    }
    for (const key of ["content", "reasoning"]) {
      if (delta?.[key]) reply.said[key] = (reply.said[key] ?? "") + delta[key];
    }
    for (const { index, ...own } of delta?.tool_calls ?? []) (reply.said.tool_calls ??= []).push(own);
    reply.finishReason = finish_reason;
  }
}

/** A reply that ends in `alternative`, at `position`. It goes on from ids, since text might be
 * tokenised another way, or end inside a character. */
export async function branch({ chat, entries }, position, alternative, settings, signal) {
  const { model, messages, tools, reasoning_effort } = chat.body; // ids belong to that model
  const turn = { model, messages, tools, reasoning_effort };
  const { tokens } = await call(request("tokenize", turn), signal);
  const before = entries.slice(0, position);
  const prompt = [...tokens, ...before.map((entry) => entry.id)];
  const id = Number(alternative.token.replace("token_id:", ""));
  const completion = (fields) =>
    request("v1/completions", { model, logprobs: ALTERNATIVES, ...settings, ...fields });

  // Two single steps give the token's entry. Forcing it tells whether it ends the reply, but makes
  // it certain; watching it in a free draw tells what chance the sampler gives it.
  const step = async (asked) => (await call(asked, signal)).choices[0];
  const forcing = completion({ prompt, max_tokens: 1, allowed_token_ids: [id] });
  const forced = await step(forcing);
  const free = await step(completion({ prompt, max_tokens: 1, watch_tokens: [id] }));
  const [{ watched, top_probs }] = free.logprobs.content;
  const entry = { ...slim(forced.logprobs.content[0]), prob: watched[0].prob, top_probs, chosen: true };
  const finishReason = forced.finish_reason === "stop" ? "stop" : null;
  const asked = finishReason ? forcing : completion({ prompt: [...prompt, id], stream: true });
  return { entries: [...before, entry], said: null, finishReason, chat, asked, next: null };
}
