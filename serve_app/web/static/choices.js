// Choices: how likely each label is after a prompt.

import { actions, saveButton } from "./actions.js";
import { drawChoices } from "./choices-result.js";
import { FieldError } from "./fields.js";
import { contentOf, Pictures } from "./pictures.js";
import { startToken } from "./scoring.js";
import { call, chosenModel, request } from "./server.js";
import { View } from "./view.js";

// The request's fields for a prompt and the lines of labels, by the way in which these follow it.
const JOINS = {
  space: afterSpace,
  exact: (prompt, lines) => ({ prompt, choices: lines.filter(Boolean) }),
  chat: (content, lines) => ({
    messages: [{ role: "user", content }],
    choices: lines.map((line) => line.trim()).filter(Boolean),
  }),
};

const view = new View("choices", { submit, doing: "Scoring…", draw, inputs });
const pictures = new Pictures(view, (isAdded) => isAdded && (view.fields.join.value = "chat"));
pictures.restore();
view.restore();

function inputs() {
  const { prompt, join, labels } = view.fields;
  return {
    "the prompt": prompt.value,
    "the pictures": pictures.list.map(({ id }) => id).join(),
    "the labels": labels.value,
    "the way that labels follow": join.value,
    "the model": chosenModel(),
  };
}

function question() {
  const { prompt, join, labels } = view.fields;
  if (pictures.list.length && join.value !== "chat") {
    throw new FieldError(join, "A picture is part of a message, so the labels must be the reply in a chat.");
  }
  const fields = JOINS[join.value](prompt.value, labels.value.split("\n"));
  if (!fields.choices.length) throw new FieldError(labels, labels.dataset.missing);
  if (new Set(fields.choices).size < fields.choices.length) {
    throw new FieldError(labels, "Two labels are the same.");
  }
  return fields;
}

/** Within a line, one space stands before a label. At the start of one, the spaces of both prompt
 * and label are its indentation, and stay. The last space belongs to the word after it. */
function afterSpace(prompt, lines) {
  const labels = lines.map((line) => line.trimEnd()).filter(Boolean);
  if (prompt.slice(prompt.lastIndexOf("\n") + 1).trim()) {
    const before = prompt.replace(/(?<! ) +$/, "");
    const space = /\S$/.test(before) ? " " : "";
    return { prompt: before, choices: labels.map((label) => space + label.trimStart()) };
  }
  const before = prompt.replace(/ $/, "");
  return { prompt: before, choices: labels.map((label) => prompt.slice(before.length) + label) };
}

/** A result keeps its pictures beside its request, so that they are stored once. */
function withPictures({ path, body }, shown = []) {
  const messages = body.messages?.map((own) => ({ ...own, content: contentOf(own.content, shown) }));
  return { path, body: { ...body, messages } };
}

async function submit(signal, given) {
  const [asked, shown] = [request("v1/choices", question()), pictures.list];
  const { model, data } = await call(withPictures(asked, shown), signal);
  const [answer] = data;
  // The labels' tokens may hold all of the prompt, or there may be none.
  const start = asked.body.prompt === answer.prompt_tail ? await startToken(model, signal) : null;
  view.show({ asked, model, answer, start: start?.token, pictures: shown }, given);
}

function draw(state) {
  if (!state) return [];
  return drawChoices(state, { actions: actions(() => [withPictures(state.asked, state.pictures)], saveButton(view)) });
}
