// A failure in the page's own words, with what to do about it here. The server's speak of its API.

import { FieldError } from "./fields.js";
import { Failure } from "./server.js";

const BY_CODE = {
  model_not_found: "The server no longer has this model. Choose another.",
  model_cannot_see: "This model cannot see pictures. Choose another model, or leave the pictures out.",
  too_many_images: "These are more pictures than the server takes at once. In a chat, the earlier ones count too.",
  image_too_large: "A picture has more pixels than the server takes. Use a smaller one.",
  invalid_image: "The server cannot read a picture. Save it again as PNG or JPEG.",
  backlog_full: "The server is busy with other requests.",
  deadline_exceeded: "The server did not finish within its time limit. Ask for less, or wait until it is less busy.",
  not_finite: "The model gave no finite numbers for this input. The server may need a wider precision for it.",
};
// The field that a part of a request comes from, where their names differ.
const FIELDS = { choices: "labels", reasoning_effort: "reasoning" };
const NO_TEMPLATE = "This model has no chat template";

/** Returns a `FieldError` for a field of `form` or the key, or else a `Failure`. */
export function explain(error, form) {
  if (error instanceof FieldError) return error;
  if (!(error instanceof Failure)) {
    console.error(error);
    return new Failure("The page could not use the server's answer. Reloading the page may help.");
  }
  if (error.code === "invalid_api_key") return keyError();
  const reworded = (words) => new Failure(words, { status: error.status });
  if (error.code in BY_CODE) return reworded(BY_CODE[error.code]);
  return (form && aboutInput(error, form)) ?? reworded(error.message.replaceAll("`", ""));
}

function keyError() {
  const field = document.getElementById("key");
  const words = field.value.trim() ? "The server does not take this key." : "This server needs an API key.";
  return new FieldError(field, words);
}

function aboutInput({ message, code, param, status }, form) {
  const { join, labels, start } = form.elements;
  const text = form.querySelector("textarea");
  const refusal = (words) => new Failure(words, { status });
  if (/^`choices` has \d+ choices/.test(message)) {
    return new FieldError(labels, "These are more labels than the server takes at once.");
  }
  if (status === 413 && form.querySelector(".pictures")) {
    return refusal("This is more than the server takes at once. Use smaller pictures, or less text.");
  }
  const isTooLong = code === "context_length_exceeded" || / characters; the limit|^The reply could hold/.test(message);
  if (isTooLong || status === 413) return new FieldError(text, text.dataset.tooLong);
  if (message.startsWith(NO_TEMPLATE)) {
    return join
      ? new FieldError(join, `${NO_TEMPLATE}. Let the labels follow the prompt, or choose another model.`)
      : refusal(`${NO_TEMPLATE}, so it cannot chat. Choose another model, or use Inspect or Choices.`);
  }
  if (message.includes("no token to start from")) {
    const advice = start ? "Score the text without one." : "Type a longer prompt.";
    return new FieldError(start ?? text, `This model has no start token. ${advice}`);
  }
  if (!param || status !== 400) return undefined;
  const [name] = param.split(/[.[]/);
  const field = form.elements[FIELDS[name] ?? name];
  const words = name === param ? message.replace(/^`\w+`: /, "").replace(/^`\w+`/, "This") : message;
  return field && new FieldError(field, words.replaceAll("`", ""));
}
