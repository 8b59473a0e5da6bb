// A chat as plain data. It is a tree, so that a branch loses nothing:
//   turn  {message, replies, current}
//   reply {entries, parts, said, finishReason, chat, asked, next, and what `open` learns}
//   part  {start, settings}
// `chat` is the turn's request, `asked` the one that gave a branch's end, `next` the following turn.
// A part is the entries from `start` on that were drawn under one request's settings.

import { ALTERNATIVES, slim, textOf } from "./entries.js";
import { call, checkSameModel, request, stream } from "./server.js";

export const currentReply = (turn) => turn.replies[turn.current];
export const lastRequest = (reply) => reply.asked ?? reply.chat;

/** The turns that are in sight. `root.next` is the first. */
export function path(root) {
  const turns = [];
  for (let turn = root.next; turn; turn = currentReply(turn).next) turns.push(turn);
  return turns;
}

/** An empty reply to `content`, which follows the reply `previous` if there is one. */
export function newReply(previous, content, offer, settings) {
  const chat = request("v1/chat/completions", {
    messages: messagesAfter(previous, content),
    stream: true,
    top_logprobs: ALTERNATIVES,
    return_token_ids: true, // a branch goes on from the very prompt that the model saw
    ...offer,
    ...settings,
  });
  const parts = [{ start: 0, settings: { ...settings, tool_choice: offer.tool_choice } }];
  const empty = { entries: [], said: { content: "" }, finishReason: null, ignored: [], next: null };
  return { ...empty, parts, chat };
}

/** The messages up to a new one. After calls it is their result. */
function messagesAfter(reply, content) {
  if (!reply) return [{ role: "user", content }];
  const said = { role: "assistant", ...(reply.said ?? { content: contentOfBranch(reply) }) };
  const results = said.tool_calls?.map(({ id }) => ({ role: "tool", tool_call_id: id, content }));
  return [...reply.chat.body.messages, said, ...(results ?? [{ role: "user", content }])];
}

/** Without the token that ends the turn and the space before it all, which the template writes. */
function contentOfBranch({ entries, finishReason, isSpaced }) {
  const text = textOf(finishReason === "stop" ? entries.slice(0, -1) : entries);
  return isSpaced ? text.replace(/^ /, "") : text;
}

/** Adds to `reply` what the server sends. `onOpen` is called once its prompt is known. */
export async function receive(reply, { onOpen, onEntry }, signal) {
  const { ignored, events } = await stream(lastRequest(reply), signal);
  for await (const event of events) {
    if (event.prompt_token_ids) {
      await open(reply, event, ignored, signal);
      onOpen();
    }
    checkSameModel(reply.fingerprint, event);
    const [{ logprobs, delta, finish_reason }] = event.choices;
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

/** Notes which model answers, its prompt, and which fields of the request had no effect. */
async function open(reply, { model, system_fingerprint, prompt_token_ids: prompt }, ignored, signal) {
  Object.assign(reply, { model, fingerprint: system_fingerprint, prompt, ignored });
  const { messages, tools, reasoning_effort } = reply.chat.body;
  if (!reasoning_effort) return;
  const { tokens } = await call(request("tokenize", { model, messages, tools }), signal);
  if (tokens.join() === prompt.join()) reply.ignored = [...new Set([...ignored, "reasoning_effort"])];
}

/** A reply that ends in `alternative`, at `position`. It goes on from ids, since text might be
 * tokenised another way, or end inside a character. */
export async function branch(reply, position, alternative, settings, signal) {
  const { model, chat } = reply; // ids belong to that model
  const { messages, tools } = chat.body;
  const template = await call(request("tokenize", { model, messages, tools }), signal);
  const before = reply.entries.slice(0, position);
  const prompt = [...reply.prompt, ...before.map((entry) => entry.id)];
  const id = Number(alternative.token.replace("token_id:", ""));
  const common = { model, logprobs: ALTERNATIVES, stop_token_ids: template.stop_token_ids };
  const completion = (fields) => request("v1/completions", { ...common, ...settings, ...fields });

  // Two single steps give the token's entry. Forcing it tells whether it ends the reply, but makes
  // it certain; watching it in a free draw tells what chance the sampler gives it.
  const step = async (asked) => {
    const answer = await call(asked, signal);
    checkSameModel(reply.fingerprint, answer);
    return answer.choices[0];
  };
  const forcing = completion({ prompt, max_tokens: 1, allowed_token_ids: [id] });
  const forced = await step(forcing);
  const free = await step(completion({ prompt, max_tokens: 1, watch_tokens: [id] }));
  const [{ watched, top_probs }] = free.logprobs.content;
  const entry = { ...slim(forced.logprobs.content[0]), prob: watched[0].prob, top_probs, chosen: true };
  const finishReason = forced.finish_reason === "stop" ? "stop" : null;
  return {
    ...reply,
    entries: [...before, entry],
    parts: [...reply.parts.filter(({ start }) => start < position), { start: position, settings }],
    said: null,
    isSpaced: template.spaces_replies,
    finishReason,
    asked: finishReason ? forcing : completion({ prompt: [...prompt, id], stream: true }),
    next: null,
  };
}
