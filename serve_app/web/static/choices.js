// Choices: how likely each label is after a prompt.

import { actions } from "./actions.js";
import { bar, element, percent, spelledOut } from "./dom.js";
import { FieldError } from "./fields.js";
import { startToken } from "./scoring.js";
import { call, chosenModel, request } from "./server.js";
import { View } from "./view.js";

const SHOWN_CHARACTERS = 60;
// The request's fields for a prompt and the lines of labels, by the way in which these follow it.
const JOINS = {
  space: afterSpace,
  exact: (prompt, lines) => ({ prompt, choices: lines.filter(Boolean) }),
  chat: (content, lines) => ({
    messages: [{ role: "user", content }],
    choices: lines.map((line) => line.trim()).filter(Boolean),
  }),
};

const view = new View("choices", { submit, draw, inputs });
view.restore();

function inputs() {
  const { prompt, join, labels } = view.fields;
  return {
    "the prompt": prompt.value,
    "the labels": labels.value,
    "the way that labels follow": join.value,
    "the model": chosenModel(),
  };
}

function question() {
  const { prompt, join, labels } = view.fields;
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

async function submit(signal, given) {
  const asked = request("v1/choices", question());
  const { model, data } = await call(asked, signal).catch((error) => {
    if (!/ choices; the limit/.test(error.message)) throw error;
    throw new FieldError(view.fields.labels, "These are more labels than the server takes at once.");
  });
  const [answer] = data;
  // The labels' tokens may hold all of the prompt, or there may be none.
  const start = asked.body.prompt === answer.prompt_tail ? await startToken(model, signal) : null;
  view.show({ asked, model, answer, start: start?.token }, given);
}

function draw(state) {
  if (!state) return [];
  const { asked, model, answer, start } = state;
  const share = (probability) => element("td", {}, percent(probability), bar(probability));
  const rows = answer.choices.map((choice) =>
    element(
      "tr",
      choice.index === answer.best_index ? { class: "best" } : {},
      element("th", { scope: "row" }, spelledOut(choice.text)),
      share(choice.relative_prob),
      share(choice.absolute_prob),
      element("td", {}, choice.logprob.toFixed(3)),
    ),
  );
  const headings = ["Label", "Relative", "Absolute", "Logprob"].map((name) =>
    element("th", { scope: "col" }, name),
  );
  const table = element(
    "table",
    {},
    element("thead", {}, element("tr", {}, ...headings)),
    element("tbody", {}, ...rows),
  );
  const meaning =
    "Relative is a label's share among these labels. Absolute is the chance that the model " +
    `writes it; together they have ${percent(answer.total_prob)}.`;
  const notes = [[meaning], ...warnings(answer)].map((note) => element("p", { class: "note" }, ...note));
  const parts = [context(asked.body, model, start), table, ...notes, ...actions([asked])];
  return [element("div", { class: "card" }, ...parts)];
}

function warnings({ prompt_tail, warnings }) {
  const overlaps = warnings.some((warning) => warning.includes("is a prefix"));
  return [
    prompt_tail && ["A token spans the join, so every figure also includes the prompt's last ", spelledOut(prompt_tail)],
    overlaps && ["One label begins another, so its figures include those of the longer one."],
  ].filter(Boolean);
}

function context({ prompt, messages }, model, start) {
  const characters = [...(prompt ?? messages[0].content)];
  const cut = characters.length > SHOWN_CHARACTERS ? "…" : "";
  const end = spelledOut(characters.slice(-SHOWN_CHARACTERS).join(""));
  const words = `${model} scores each label ${messages ? "as its reply to" : "right after"} ${cut}`;
  const opening = start ? [`its start token ${start}`] : [];
  const parts = characters.length ? [...opening.map((own) => `${own} and `), end] : opening;
  return element("p", { class: "note context" }, words, ...(parts.length ? parts : ["nothing"]));
}
