// Inspect: every token of a text, tinted by its probability, or by how two models differ.

import { actions, saveButton } from "./actions.js";
import { Details } from "./details.js";
import { boundDivergence } from "./divergence.js";
import { FieldError } from "./fields.js";
import { drawInspection } from "./inspect-result.js";
import { score } from "./scoring.js";
import { chosenModel } from "./server.js";
import { View } from "./view.js";

const view = new View("inspect", { submit, doing: "Scoring…", draw, inputs, onFold: () => details.clear() });
const details = new Details(
  view.root.querySelector("aside"),
  "Score a text, then point at a token to see what else the model expected there.",
);
view.restore();

function inputs() {
  const { text, start, nucleus_p, against } = view.fields;
  return {
    "the text": text.value,
    "the model": chosenModel(),
    "the comparison": against.value,
    "the start token": start.checked,
    "the nucleus": nucleus_p.value,
  };
}

async function submit(signal, given) {
  const { text, start, nucleus_p, against } = view.fields;
  const options = { hasStart: start.checked, nucleus: nucleus_p.valueAsNumber };
  const [value, sides] = [text.value, []];
  for (const model of [chosenModel(), ...(against.value ? [against.value] : [])]) {
    const onWindow = (place, count) => count > 1 && view.status.working(`Scoring window ${place} of ${count}…`);
    sides.push(await score(model, value, options, signal, onWindow));
  }
  if (sides.some(({ requests }) => !requests.length)) {
    throw new FieldError(text, "This text is too short: it has no token that can be scored.");
  }
  if (sides.length > 1) view.status.working("Measuring the divergence…");
  const divergence = sides.length > 1 ? await boundDivergence(...sides, signal) : undefined;
  view.show({ sides, divergence, bytes: new TextEncoder().encode(value).length }, given);
}

function draw(state) {
  details.clear();
  if (!state) return [];
  const requests = () => state.sides.flatMap((side) => side.requests);
  return drawInspection(state, details, (...buttons) => actions(requests, ...buttons, saveButton(view)));
}
