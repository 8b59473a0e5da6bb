// Chat: replies tinted as they arrive, which can be taken up again from any alternative.

import { actions, saveButton } from "./actions.js";
import { branch } from "./branching.js";
import { Transcript } from "./chat-result.js";
import {
  currentReply,
  dropUnanswered,
  lastRequest,
  messagesOf,
  newReply,
  path,
  receive,
  rewound,
} from "./conversation.js";
import { Details } from "./details.js";
import { button, element } from "./dom.js";
import { VIEWS } from "./entries.js";
import { check, FieldError } from "./fields.js";
import { store } from "./keeping.js";
import { Pictures } from "./pictures.js";
import { Drafts, EarlierChats } from "./recovery.js";
import { Failure } from "./server.js";
import { View } from "./view.js";

const SAMPLERS = ["temperature", "top_p", "top_k", "min_p", "max_tokens", "seed"];
const WAITING = "Waiting for the first token…";
const WINDOW_IS_FULL = "The chat fills the model's window here. Branch at an earlier token, or start a new chat.";

const view = new View("chat", { submit: (signal) => send(drafts.typed, signal), doing: WAITING, draw });
const details = new Details(
  view.root.querySelector("aside"),
  "Click a token of a reply, then one of its alternatives to continue from there.",
);
const transcript = new Transcript(view.root.querySelector(".switch"), details);
const pictures = new Pictures(view, () => (view.fields.message.required = !pictures.list.length));
pictures.restore();
const drafts = new Drafts(view.root.querySelector(".unsent"), view.fields.message, pictures);
const earlier = new EarlierChats(view.root.querySelector(".earlier"), openChat);
const save = saveButton(view, turnsInSight);

view.fields.clear.after(save);
view.fields.clear.addEventListener("click", () => openChat(null));
view.form.addEventListener("input", nameTheOffer);
view.fields.tools.closest("details").open = Boolean(nameTheOffer());
view.show(null);
view.restore(giveBackUnanswered);
if (earlier.restore()) view.status.failed("The earlier chats were too large for the browser to keep.");

/** Puts the chat aside, for an earlier one or, with null, a new one. */
function openChat(root) {
  view.run(() => {
    earlier.swap(view.state, root);
    view.show(root);
  });
}

/** A saved file holds no branch that its sender did not see in it. */
function turnsInSight() {
  return path(view.state).map((turn) => ({ ...turn, replies: [{ ...currentReply(turn), next: null }], current: 0 }));
}

/** There is always a seed, so that the copied request gives the same reply. */
function settings() {
  const fields = SAMPLERS.map((name) => view.fields[name]);
  check(fields);
  const given = fields.filter((field) => field.value !== "");
  return {
    seed: Math.floor(Math.random() * 1e6),
    ...Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber])),
    ...VIEWS,
    post_sampling_probs: true,
    return_tokens_as_token_ids: true, // the only way to learn every alternative's id
  };
}

function offer() {
  const { reasoning, tools, tool_choice } = view.fields;
  const effort = { reasoning_effort: reasoning.value || undefined };
  if (!tools.value.trim()) return effort;
  try {
    const list = Array.isArray(JSON.parse(tools.value)) ? tools.value : `[${tools.value}]`;
    return { ...effort, tools: list, tool_choice: tool_choice.value };
  } catch {
    throw new FieldError(tools, "This is not JSON.");
  }
}

/** Names the settings in force beside their heading, which shows while they are folded away. */
function nameTheOffer() {
  const { reasoning, tools, tool_choice } = view.fields;
  const offered = tool_choice.value === "required" ? "a tool call required" : "tools offered";
  const words = [reasoning.value && `effort ${reasoning.value}`, tools.value.trim() && offered].filter(Boolean);
  return (view.root.querySelector(".in-force").textContent = words.length ? `: ${words.join(", ")}` : "");
}

/** Returns whether there was a message without a reply. */
function giveBackUnanswered(root) {
  const turns = dropUnanswered(root);
  for (const turn of turns) drafts.giveBack(turn);
  return turns.length > 0;
}

async function send(draft, signal) {
  const root = view.state ?? { next: null };
  const last = path(root).at(-1);
  const turn = { ...draft, replies: [newReply(offer(), settings())], current: 0 };
  (last ? currentReply(last) : root).next = turn;
  drafts.take(draft);
  view.show(root);
  view.result.lastElementChild.scrollIntoView({ block: "nearest" }); // on a phone, the form fills the window
  store(); // a long chat may not be saved in time if the page is left now
  try {
    await write(turn, signal);
  } catch (error) {
    if (!currentReply(turn).entries.length) error.retry = () => view.run((again) => send(draft, again), WAITING);
    throw error;
  } finally {
    if (giveBackUnanswered(root)) view.show(root);
  }
}

/** Receives the rest of a turn's reply. */
async function write(turn, signal) {
  const reply = currentReply(turn);
  const onOpen = () => transcript.describe(reply, true);
  const onEntry = (entry) => {
    view.status.working("Writing…");
    transcript.textOf(reply).push(entry);
  };
  onOpen();
  try {
    await receive(reply, messagesOf(view.state, turn), { onOpen, onEntry }, signal);
  } catch (error) {
    if (error instanceof Failure) error.retry = () => askAgain(turn);
    throw error;
  } finally {
    transcript.describe(reply, false);
    nameTheMessage();
  }
}

function choose(turn, position, alternative) {
  const work = async (signal) => {
    const messages = messagesOf(view.state, turn);
    try {
      const reply = await branch(currentReply(turn), messages, position, alternative, settings(), signal);
      turn.current = turn.replies.push(reply) - 1;
      view.show(view.state);
      transcript.textOf(reply).visit(position);
      if (!reply.finishReason) await write(turn, signal);
    } catch (error) {
      throw error.code === "context_length_exceeded" ? new Failure(WINDOW_IS_FULL, { status: 400 }) : error;
    }
  };
  view.run(work, WAITING);
}

/** Repeats the request of an unfinished reply, with its seed. Both stay as branches, unless one is
 * only the beginning of the other. */
function askAgain(turn) {
  const work = async (signal) => {
    const earlierTry = currentReply(turn);
    const reply = rewound(earlierTry);
    const begins = (short, long) => short.entries.every(({ id }, place) => id === long.entries[place]?.id);
    turn.current = turn.replies.push(reply) - 1;
    view.show(view.state);
    try {
      await write(turn, signal);
    } finally {
      if (!reply.finishReason && begins(reply, earlierTry)) keepOnly(turn, earlierTry, reply);
      else if (!earlierTry.next && begins(earlierTry, reply)) keepOnly(turn, reply, earlierTry);
    }
  };
  view.run(work, WAITING);
}

function keepOnly(turn, kept, dropped) {
  turn.replies = turn.replies.filter((reply) => reply !== dropped);
  turn.current = turn.replies.indexOf(kept);
  view.show(view.state);
}

function nameTheMessage() {
  const last = path(view.state ?? {}).at(-1);
  const calls = (last && currentReply(last).said?.tool_calls?.length) ?? 0;
  const label = ["Message", "Result of the call"][calls] ?? `One result for all ${calls} calls`;
  view.root.querySelector(".addressed").textContent = label;
}

function draw(root) {
  const turns = path(root ?? {});
  save.hidden = !turns.length;
  nameTheMessage();
  return transcript.draw(turns, buttonsOf, choose);
}

function buttonsOf(turn, ...others) {
  const again = button("Ask again", () => askAgain(turn), { class: "again" });
  const requests = () => [lastRequest(currentReply(turn), messagesOf(view.state, turn))];
  return actions(requests, ...branchPicker(turn), again, ...others);
}

function branchPicker(turn) {
  const count = turn.replies.length;
  const step = (sign, label, by) => {
    // As a run, it first stops what may be about to go out of sight.
    const move = () => {
      const place = path(view.state).indexOf(turn);
      turn.current = (turn.current + by + turn.replies.length) % turn.replies.length;
      view.show(view.state);
      view.result.children[place].querySelector(`[aria-label="${label}"]`)?.focus();
    };
    return button(sign, () => view.run(move), { "aria-label": label });
  };
  const words = `Branch ${turn.current + 1} of ${count}`;
  const parts = [step("‹", "Previous branch", -1), words, step("›", "Next branch", 1)];
  return count > 1 ? [element("span", { class: "branches" }, ...parts)] : [];
}
