// A chat as plain data. It is a tree, so that a branch loses nothing:
//   turn  {message, pictures, replies, current}
//   reply {entries, parts, said, finishReason, chat, asked, next, and what `open` learns}
//   part  {start, settings}
// `chat` is the turn's request, `asked` the one that gave a branch's end, `next` the following turn.
// Neither holds the messages, which the tree gives: or each reply would store all earlier pictures.
// A part is the entries from `start` on that were drawn under one request's settings.

import { ALTERNATIVES, slim, textOf } from "./entries.js";
import { contentOf } from "./pictures.js";
import { call, checkSameModel, request, stream } from "./server.js";

export const CHAT = "v1/chat/completions";

export const currentReply = (turn) => turn.replies[turn.current];

/** The turns that are in sight. `root.next` is the first. */
export function path(root) {
  const turns = [];
  for (let turn = root.next; turn; turn = currentReply(turn).next) turns.push(turn);
  return turns;
}

/** The messages that `last`, a turn in sight, answers. A message after calls is their result. */
export function messagesOf(root, last) {
  const turns = path(root);
  return turns.slice(0, turns.indexOf(last) + 1).flatMap((turn, place) => {
    const content = contentOf(turn.message, turn.pictures);
    if (!place) return [{ role: "user", content }];
    const reply = currentReply(turns[place - 1]);
    const said = { role: "assistant", ...(reply.said ?? { content: contentOfBranch(reply) }) };
    const results = said.tool_calls?.map(({ id }) => ({ role: "tool", tool_call_id: id, content }));
    return [said, ...(results ?? [{ role: "user", content }])];
  });
}

/** Without the token that ends the turn and the space before it all, which the template writes. */
export function contentOfBranch({ entries, finishReason, isSpaced }) {
  const text = textOf(finishReason === "stop" ? entries.slice(0, -1) : entries);
  return isSpaced ? text.replace(/^ /, "") : text;
}

/** A stored request as it is sent. One with `begun` goes on from that text of the reply. */
export function withMessages({ path, body, begun }, messages) {
  if (path !== CHAT) return { path, body };
  if (!begun) return { path, body: { ...body, messages } };
  const all = [...messages, { role: "assistant", content: begun }];
  return { path, body: { ...body, messages: all, continue_final_message: true } };
}

export const lastRequest = (reply, messages) => withMessages(reply.asked ?? reply.chat, messages);

export function newReply(offer, settings) {
  const chat = request(CHAT, {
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

/** A copy of `reply` as it was before its last request. */
export function rewound(reply) {
  const entries = reply.entries.slice(0, reply.entries.findLastIndex((entry) => entry.chosen) + 1);
  return { ...reply, entries, said: reply.said && { content: "" }, finishReason: null, next: null };
}

/** Removes every turn that got no token and has none after it, and returns these. */
export function dropUnanswered(parent) {
  const turn = parent.next;
  if (!turn) return [];
  const dropped = turn.replies.flatMap(dropUnanswered);
  if (turn.replies.some(({ entries, next }) => entries.length || next)) return dropped;
  parent.next = null;
  return [turn, ...dropped];
}

/** Adds to `reply` what the server sends. `onOpen` is called once its prompt is known. */
export async function receive(reply, messages, { onOpen, onEntry }, signal) {
  const { ignored, events } = await stream(lastRequest(reply, messages), signal);
  for await (const event of events) {
    if (event.prompt_token_ids) {
      await open(reply, messages, event, ignored, signal);
      onOpen();
    }
    checkSameModel(reply.fingerprint, event);
    const [{ logprobs, delta, finish_reason }] = event.choices;
    for (const entry of (logprobs?.content ?? []).map(slim)) {
      reply.entries.push(entry);
      onEntry(entry);
    }
    if (reply.said) addDelta(reply.said, delta); // a branch has only its entries
    reply.finishReason = finish_reason;
  }
}

function addDelta(said, delta) {
  for (const key of ["content", "reasoning"]) {
    if (delta?.[key]) said[key] = (said[key] ?? "") + delta[key];
  }
  for (const { index, ...own } of delta?.tool_calls ?? []) (said.tool_calls ??= []).push(own);
}

/** Notes which model answers, its prompt, and which fields of the request had no effect. */
async function open(reply, messages, { model, system_fingerprint, prompt_token_ids: prompt }, ignored, signal) {
  Object.assign(reply, { model, fingerprint: system_fingerprint, prompt, ignored });
  const { tools, reasoning_effort } = reply.chat.body;
  if (!reasoning_effort) return;
  const { tokens } = await call(request("tokenize", { model, messages, tools }), signal);
  if (tokens.join() === prompt.join()) reply.ignored = [...new Set([...ignored, "reasoning_effort"])];
}
