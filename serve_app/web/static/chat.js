// Chat: replies tinted as they arrive, which can be taken up again from any alternative.

import { Details } from "./details.js";
import { element } from "./dom.js";
import { ALTERNATIVES, textOf, VIEWS } from "./entries.js";
import { call, request, stream } from "./server.js";
import { legend, TokenText } from "./tokens.js";
import { View } from "./view.js";

const SAMPLERS = ["temperature", "top_p", "top_k", "min_p", "max_tokens", "seed"];

const view = new View("chat", { describe, submit });
const details = new Details(
  view.root.querySelector("aside"),
  "Click a token of a reply, then one of its alternatives to continue from there.",
);
const turns = []; // {message, node, reply, asked, finishReason}

view.root.querySelector(".switch").after(legend());
view.root.querySelector(".switch").addEventListener("change", (event) => {
  details.stage = event.target.value;
  details.repaint();
  for (const turn of turns) turn.reply.repaint();
});
view.fields.clear.addEventListener("click", () => view.run(() => keepTurns(0)));

function settings() {
  const given = SAMPLERS.filter((name) => view.fields[name].value !== "");
  return {
    ...Object.fromEntries(given.map((name) => [name, view.fields[name].valueAsNumber])),
    ...VIEWS,
    post_sampling_probs: true,
    return_tokens_as_token_ids: true, // the only way to learn every alternative's id
  };
}

function chatRequest(message) {
  const answered = turns.filter((turn) => turn.reply.entries.length);
  const messages = answered.flatMap(({ message, reply, finishReason }) => {
    const said = finishReason === "stop" ? reply.entries.slice(0, -1) : reply.entries;
    return [
      { role: "user", content: message },
      { role: "assistant", content: textOf(said) },
    ];
  });
  messages.push({ role: "user", content: message });
  const fields = { messages, stream: true, top_logprobs: ALTERNATIVES, ...settings() };
  return request("v1/chat/completions", fields);
}

/** The message being written or, while there is none, the last one sent. */
function describe() {
  const { value } = view.fields.message;
  return value || !turns.length ? chatRequest(value) : turns.at(-1).asked;
}

function keepTurns(count) {
  for (const turn of turns.splice(count)) turn.node.remove();
  details.clear();
}

async function submit(signal) {
  const message = view.fields.message.value;
  const turn = { message, asked: chatRequest(message), finishReason: null };
  turn.reply = new TokenText(details, (position, alternative) =>
    view.run((signal) => branch(turn, position, alternative, signal)),
  );
  turn.node = element(
    "div",
    { class: "turn" },
    element("p", { class: "message", dir: "auto" }, message),
    element("div", { class: "card" }, turn.reply.node),
  );
  turns.push(turn);
  view.result.append(turn.node);
  view.fields.message.value = "";
  try {
    await receive(turn, turn.asked, signal);
  } finally {
    if (!turn.reply.entries.length && turns.includes(turn)) {
      turns.splice(turns.indexOf(turn), 1);
      turn.node.remove();
      view.fields.message.value ||= message;
    }
  }
}

async function receive(turn, asked, signal) {
  for await (const { choices } of stream(asked, signal)) {
    for (const entry of choices[0].logprobs?.content ?? []) turn.reply.push(entry);
    turn.finishReason = choices[0].finish_reason;
  }
}

/** Continue from ids, not text: text might be tokenised another way, or end inside a character. */
async function branch(turn, position, alternative, signal) {
  const { model, messages } = turn.asked.body; // ids mean something only to the model that spoke
  const { tokens } = await call(request("tokenize", { model, messages }), signal);
  const prompt = [...tokens, ...turn.reply.entries.slice(0, position).map((entry) => entry.id)];
  const id = Number(alternative.token.replace("token_id:", ""));
  const completion = (fields) =>
    request("v1/completions", { model, logprobs: ALTERNATIVES, ...settings(), ...fields });

  // Two single steps give the token's entry. Forcing it tells whether it ends the reply, but makes
  // it certain; watching it in a free draw tells what chance the sampler gives it.
  const step = async (fields) =>
    (await call(completion({ prompt, max_tokens: 1, ...fields }), signal)).choices[0];
  const forced = await step({ allowed_token_ids: [id] });
  const [{ watched, top_probs }] = (await step({ watch_tokens: [id] })).logprobs.content;
  const entry = { ...forced.logprobs.content[0], prob: watched[0].prob, top_probs, chosen: true };

  keepTurns(turns.indexOf(turn) + 1);
  turn.reply.truncate(position);
  turn.reply.push(entry);
  const cell = turn.reply.cellAt(position);
  cell.node.focus();
  details.pin(cell);
  turn.finishReason = forced.finish_reason;
  if (forced.finish_reason === "stop") return;
  await receive(turn, completion({ prompt: [...prompt, id], stream: true }), signal);
}
