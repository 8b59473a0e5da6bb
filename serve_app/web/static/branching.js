// Takes a reply up again from one of a token's alternatives.

import { CHAT, contentOfBranch, withMessages } from "./conversation.js";
import { ALTERNATIVES, slim } from "./entries.js";
import { call, checkSameModel, Failure, request } from "./server.js";

const RECUT =
  "After a picture a reply can only go on from its text, and the model would read this text as other tokens. " +
  "Pick another alternative, or an earlier token.";

/** A reply to `messages` that ends in `alternative`, at `position`. */
export async function branch(reply, messages, position, alternative, settings, signal) {
  const { model } = reply; // ids belong to that model
  const { tools, reasoning_effort } = reply.chat.body;
  const turn = { model, tools, reasoning_effort };
  const template = await call(request("tokenize", { ...turn, messages }), signal);
  const isSpaced = template.spaces_replies;
  const idsWith = (entries) => [...(reply.prompt ?? template.tokens), ...entries.map((entry) => entry.id)];

  // It goes on from ids, since text might be tokenised another way, or end inside a character.
  const fromIds = (entries) => {
    const common = { model, logprobs: ALTERNATIVES, stop_token_ids: template.stop_token_ids };
    return request("v1/completions", { ...common, ...settings, prompt: idsWith(entries) });
  };
  // But ids carry no picture. Then it goes on from text, provided that this gives the same ids.
  const fromText = async (entries) => {
    const begun = contentOfBranch({ entries, isSpaced });
    const { body } = withMessages({ ...request(CHAT, turn), begun }, messages);
    const { tokens } = await call({ path: "tokenize", body }, signal);
    if (tokens.join() !== idsWith(entries).join()) throw new Failure(RECUT, { status: 400 });
    return { ...request(CHAT, { ...turn, top_logprobs: ALTERNATIVES, ...settings }), begun };
  };
  const after = messages.some(({ content }) => Array.isArray(content)) ? fromText : fromIds;

  // Two single steps give the token's entry. Forcing it tells whether it ends the reply, but makes
  // it certain; watching it in a free draw tells what chance the sampler gives it.
  const step = async (asked) => {
    const answer = await call(withMessages(asked, messages), signal);
    checkSameModel(reply.fingerprint, answer);
    return answer.choices[0];
  };
  const before = reply.entries.slice(0, position);
  const id = Number(alternative.token.replace("token_id:", ""));
  const single = withFields(await after(before), { max_tokens: 1 });
  const forcing = withFields(single, { allowed_token_ids: [id] });
  const forced = await step(forcing);
  const free = await step(withFields(single, { watch_tokens: [id] }));
  const [{ watched, top_probs }] = free.logprobs.content;
  const entries = [...before, { ...slim(forced.logprobs.content[0]), prob: watched[0].prob, top_probs, chosen: true }];
  const finishReason = forced.finish_reason === "stop" ? "stop" : null;
  return {
    ...reply,
    entries,
    parts: [...reply.parts.filter(({ start }) => start < position), { start: position, settings }],
    said: null,
    isSpaced,
    finishReason,
    asked: finishReason ? forcing : withFields(await after(entries), { stream: true }),
    next: null,
  };
}

const withFields = (asked, fields) => ({ ...asked, body: { ...asked.body, ...fields } });
