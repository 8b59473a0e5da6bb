// A tab may hold a bare result, stored without its inputs. This gives it what the page now needs.

import { differ, textOf } from "./entries.js";

/** Each returns what `View` keeps. `now` are the form's inputs, which count if they fit the result. */
export const upgrade = {
  inspect(state, now) {
    const [{ model, entries }, other] = state.sides;
    const text = differ(now["the text"], textOf(entries)) ? null : now["the text"];
    return { state, inputs: { ...now, "the text": text, "the model": model, "the comparison": other?.model ?? "" } };
  },

  choices(state, now) {
    const { prompt, messages, choices } = state.asked.body;
    const ifFitting = (name, sent) => ({ [name]: differ(now[name].trim(), sent.trim()) ? null : now[name] });
    const given = {
      ...ifFitting("the prompt", prompt ?? messages[0].content),
      ...ifFitting("the labels", choices.join("\n")),
    };
    return { state, inputs: { ...now, ...given, "the model": state.model } };
  },

  chat(state) {
    upgradeTurn(state.next);
    return { state };
  },
};

function upgradeTurn(turn) {
  for (const reply of turn?.replies ?? []) {
    const { body } = reply.chat;
    Object.assign(reply, { model: body.model, ignored: [], parts: partsOf(reply, turn.replies) });
    body.tools &&= JSON.stringify(body.tools);
    body.return_token_ids = true;
    upgradeTurn(reply.next);
  }
  for (const reply of turn?.replies ?? []) {
    if (reply.asked.path === reply.chat.path) delete reply.asked;
  }
}

/** A reply has only its last request. Each earlier part's is that of the branch that it was copied from. */
function partsOf({ entries, chat, asked }, replies) {
  const picks = entries.flatMap((entry, position) => (entry.chosen ? [position] : []));
  const parts = picks.map((start, place) => {
    const shared = entries.slice(0, picks[place + 1]);
    const isSource = (other) =>
      other.entries.findLastIndex((entry) => entry.chosen) === start &&
      shared.every((entry, position) => entry.id === other.entries[position]?.id);
    const source = place === picks.length - 1 ? asked : replies.find(isSource).asked;
    return { start, settings: settingsIn(source) };
  });
  return picks[0] === 0 ? parts : [{ start: 0, settings: settingsIn(chat) }, ...parts];
}

const settingsIn = ({ body: { messages, prompt, tools, ...settings } }) => settings;
