// Runs in a saved file. It draws the result as the page does, without what would need a server.

import { Transcript } from "./chat-result.js";
import { drawChoices } from "./choices-result.js";
import { Details } from "./details.js";
import { element, radios } from "./dom.js";
import { drawInspection } from "./inspect-result.js";

const { view, data } = JSON.parse(document.getElementById("saved").textContent);
const result = document.querySelector(".result");
const row = (...buttons) => [element("div", { class: "actions" }, ...buttons)];

function addDetails() {
  const aside = element("aside", { "aria-label": "Token details" });
  result.closest("section").append(aside);
  return new Details(aside, "Point at a token to see what else the model expected there.");
}

function addSwitch() {
  result.before(radios("Probabilities", "stage", { before: "Before sampling", after: "After sampling" }));
  return result.previousElementSibling;
}

const DRAW = {
  inspect: () => drawInspection(data, addDetails(), row),
  choices: () => drawChoices(data, { isWhole: true }),
  chat: () => new Transcript(addSwitch(), addDetails()).draw(data, (turn, ...buttons) => row(...buttons)),
};
result.replaceChildren(...DRAW[view]());
