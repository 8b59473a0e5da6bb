// Choices: how likely each label is after a prompt.

import { actions } from "./actions.js";
import { bar, element, percent, spelledOut } from "./dom.js";
import { FieldError } from "./fields.js";
import { call, request } from "./server.js";
import { View } from "./view.js";

const SHOWN_CHARACTERS = 60;

const view = new View("choices", { submit, draw });
view.restore();

function question() {
  const { prompt, join, labels } = view.fields;
  const typed = labels.value.split("\n").filter((label) => label.trim());
  const choices = join.value === "exact" ? typed : typed.map((label) => label.trim());
  if (!choices.length) throw new FieldError(labels, labels.dataset.missing);
  if (new Set(choices).size < choices.length) {
    throw new FieldError(labels, "Two labels are the same.");
  }
  if (join.value === "exact") return { prompt: prompt.value, choices };
  if (join.value === "chat") return { messages: [{ role: "user", content: prompt.value }], choices };
  // A space belongs to the word after it. At the start of a line there is none.
  const before = prompt.value.replace(/ +$/, "");
  const space = /\S$/.test(before) ? " " : "";
  return { prompt: before, choices: choices.map((label) => space + label) };
}

async function submit(signal) {
  const asked = request("v1/choices", question());
  const { model, data } = await call(asked, signal).catch((error) => {
    if (!/ choices; the limit/.test(error.message)) throw error;
    throw new FieldError(view.fields.labels, "These are more labels than the server takes at once.");
  });
  view.show({ asked, model, answer: data[0] });
}

function draw(state) {
  if (!state) return [];
  const { asked, model, answer } = state;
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
  const notes = [meaning, ...warnings(answer)].map((note) => element("p", { class: "note" }, note));
  const parts = [context(asked.body, model), table, ...notes, ...actions([asked])];
  return [element("div", { class: "card" }, ...parts)];
}

function warnings({ prompt_tail, warnings }) {
  const overlaps = warnings.some((warning) => warning.includes("is a prefix"));
  return [
    prompt_tail && `A token spans the join, so every figure also includes the prompt's last “${prompt_tail}”.`,
    overlaps && "One label begins another, so its figures include those of the longer one.",
  ].filter(Boolean);
}

function context({ prompt, messages }, model) {
  const characters = [...(prompt ?? messages[0].content)];
  const cut = characters.length > SHOWN_CHARACTERS ? "…" : "";
  const end = spelledOut(characters.slice(-SHOWN_CHARACTERS).join(""));
  const words = `${model} scores each label ${messages ? "as its reply to" : "right after"} ${cut}`;
  return element("p", { class: "note context" }, words, characters.length ? end : "nothing");
}
