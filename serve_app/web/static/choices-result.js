// Draws the probabilities of labels.

import { bar, element, message, percent, spelledOut } from "./dom.js";

const SHOWN_CHARACTERS = 60;

/** `isWhole` also shows the whole prompt, for a reader who lacks the form. */
export function drawChoices({ asked, model, answer, start, pictures = [] }, { actions = [], isWhole = false }) {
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
  const { prompt, messages } = asked.body;
  const text = prompt ?? messages[0].content;
  const heading = context(text, { model, start, isReply: Boolean(messages), count: pictures.length });
  const card = element("div", { class: "card" }, heading, table, ...notes, ...actions);
  return isWhole ? [message({ message: text, pictures }), card] : [card];
}

function warnings({ prompt_tail, warnings }) {
  const overlaps = warnings.some((warning) => warning.includes("is a prefix"));
  return [
    prompt_tail && ["A token spans the join, so every figure also includes the prompt's last ", spelledOut(prompt_tail)],
    overlaps && ["One label begins another, so its figures include those of the longer one."],
  ].filter(Boolean);
}

function context(text, { model, start, isReply, count }) {
  const characters = [...text];
  const cut = characters.length > SHOWN_CHARACTERS ? "…" : "";
  const end = characters.length ? [cut, spelledOut(characters.slice(-SHOWN_CHARACTERS).join(""))] : [];
  const opening = [start && `its start token ${start}`, count && (count > 1 ? `${count} pictures` : "a picture")];
  const before = opening.filter(Boolean).map((words) => (end.length ? `${words} and ` : words));
  const words = `${model} scores each label ${isReply ? "as its reply to" : "right after"} `;
  const parts = [...before, ...end];
  return element("p", { class: "note context" }, words, ...(parts.length ? parts : ["nothing"]));
}
