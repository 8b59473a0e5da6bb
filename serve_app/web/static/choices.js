// Choices: how likely each label is after a prompt.

import { bar, element, percent, spelledOut } from "./dom.js";
import { call, request } from "./server.js";
import { View } from "./view.js";

const view = new View("choices", { describe, submit });

function describe() {
  const prompt = view.fields.prompt.value;
  const join = view.fields.join.value;
  const labels = view.fields.labels.value.split("\n").filter((label) => label.trim());
  if (join === "exact") return request("v1/choices", { prompt, choices: labels });
  const choices = labels.map((label) => label.trim());
  if (join === "chat") {
    return request("v1/choices", { messages: [{ role: "user", content: prompt }], choices });
  }
  return request("v1/choices", { prompt, choices: choices.map((label) => ` ${label}`) });
}

async function submit(signal) {
  view.result.replaceChildren();
  const [answer] = (await call(describe(), signal)).data;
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
  const notes = [meaning, ...answer.warnings].map((note) => element("p", { class: "note" }, note));
  view.result.append(element("div", { class: "card" }, table, ...notes));
}
