// Chat: replies tinted as they arrive, which can be taken up again from any alternative.

import { actions, surpriseButton } from "./actions.js";
import { branch, currentReply, lastRequest, newReply, path, receive } from "./conversation.js";
import { Details } from "./details.js";
import { button, element } from "./dom.js";
import { VIEWS } from "./entries.js";
import { check, FieldError } from "./fields.js";
import { provenance, samplerAt } from "./provenance.js";
import { EarlierChats, Unsent } from "./recovery.js";
import { legend, TokenText } from "./tokens.js";
import { View } from "./view.js";

const SAMPLERS = ["temperature", "top_p", "top_k", "min_p", "max_tokens", "seed"];

const view = new View("chat", { submit, draw });
const details = new Details(
  view.root.querySelector("aside"),
  "Click a token of a reply, then one of its alternatives to continue from there.",
);
const stages = view.root.querySelector(".switch");
const unsent = new Unsent(view.root.querySelector(".unsent"), view.fields.message);
const earlier = new EarlierChats(view.root.querySelector(".earlier"), openChat);
const drawn = new Map(); // reply -> {text, notes}, for those in sight

details.stage = stages.querySelector(":checked").value;
stages.after(legend());
stages.addEventListener("change", (event) => {
  details.stage = event.target.value;
  details.repaint();
  for (const { text } of drawn.values()) text.repaint();
});
view.fields.clear.addEventListener("click", () => openChat(null));
view.fields.tools.closest("details").open = Boolean(view.fields.tools.value);
view.restore();
if (earlier.restore()) view.error.append(" The earlier chats were too large for this tab to keep.");

/** Puts the chat aside, for an earlier one or, with null, a new one. */
function openChat(root) {
  view.run(() => {
    earlier.swap(view.state, root);
    view.show(root);
  });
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

async function submit(signal) {
  const root = view.state ?? { next: null };
  const [message, last] = [view.fields.message.value, path(root).at(-1)];
  const parent = last ? currentReply(last) : root;
  const reply = newReply(last && parent, message, offer(), settings());
  const turn = (parent.next = { message, replies: [reply], current: 0 });
  view.show(root);
  view.fields.message.value = "";
  try {
    await continueReply(reply, signal);
  } catch (error) {
    const isTools = /^tool/.test(error.param);
    throw isTools ? new FieldError(view.fields.tools, error.message.replaceAll("`", "")) : error;
  } finally {
    if (!reply.entries.length && !reply.next && parent.next === turn) {
      parent.next = null;
      if (view.state === root) view.show(root);
      else earlier.dropEmpty();
      unsent.giveBack(message);
    }
  }
}

async function continueReply(reply, signal) {
  const describe = (isRunning) => drawn.get(reply)?.notes.replaceChildren(...provenance(reply, isRunning));
  const onEntry = (entry) => drawn.get(reply)?.text.push(entry);
  describe(true);
  try {
    await receive(reply, { onOpen: () => describe(true), onEntry }, signal);
  } finally {
    describe(false);
    nameTheMessage();
  }
}

async function choose(turn, position, alternative, signal) {
  const reply = await branch(currentReply(turn), position, alternative, settings(), signal);
  turn.current = turn.replies.push(reply) - 1;
  view.show(view.state);
  drawn.get(reply).text.visit(position);
  if (!reply.finishReason) await continueReply(reply, signal);
}

function nameTheMessage() {
  const calls = [...drawn.keys()].at(-1)?.said?.tool_calls?.length ?? 0;
  const label = ["Message", "Result of the call"][calls] ?? `One result for all ${calls} calls`;
  view.root.querySelector(".addressed").textContent = label;
}

function draw(root) {
  details.clear();
  drawn.clear();
  const turns = path(root ?? {}).map(drawTurn);
  nameTheMessage();
  return turns;
}

function drawTurn(turn) {
  const reply = currentReply(turn);
  const onChoose = (...place) => view.run((signal) => choose(turn, ...place, signal));
  const samplerOf = (position) => samplerAt(reply, position);
  const text = new TokenText(details, reply.entries, { onChoose, samplerOf });
  const notes = element("div", { class: "provenance" }, ...provenance(reply));
  drawn.set(reply, { text, notes });
  const buttons = actions([lastRequest(reply)], surpriseButton(text), ...branchPicker(turn));
  return element(
    "div",
    { class: "turn" },
    element("p", { class: "message", dir: "auto" }, turn.message),
    element("div", { class: "card" }, text.node, notes, ...buttons),
  );
}

function branchPicker(turn) {
  const count = turn.replies.length;
  const step = (sign, label, by) => {
    const move = () => {
      view.stop(); // what is running may be about to go out of sight
      const place = path(view.state).indexOf(turn);
      turn.current = (turn.current + by + count) % count;
      view.show(view.state);
      view.result.children[place].querySelector(`[aria-label="${label}"]`).focus();
    };
    return button(sign, move, { "aria-label": label });
  };
  const words = `Branch ${turn.current + 1} of ${count}`;
  const parts = [step("‹", "Previous branch", -1), words, step("›", "Next branch", 1)];
  return count > 1 ? [element("span", { class: "branches" }, ...parts)] : [];
}
