// The model pickers, and the API key that the list of models may need.

import { clearProblems, FieldError } from "./fields.js";
import { explain } from "./problems.js";
import { call, chosenModel } from "./server.js";

const RETRY_MS = 2000; // while the server is starting

const connection = document.getElementById("connection");
const key = document.getElementById("key");
const problem = document.getElementById("connection-error");
let retry;

async function list(signal) {
  const { data } = await call({ path: "v1/models" }, signal);
  for (const picker of document.querySelectorAll("[data-models]")) {
    const options = data.map(({ id }) => new Option(id, id, false, id === picker.value));
    picker.replaceChildren(...picker.querySelectorAll('[value=""]'), ...options);
  }
  dispatchEvent(new Event("change")); // a chosen model may be gone
  // It is never hidden: a button that moved while it is being pressed would miss the click.
  document.getElementById("against").disabled = data.length < 2;
  problem.textContent = "";
}

/** A request may be made before the server has listed its models, as when the key has just been typed. */
export async function needModel(signal) {
  if (!chosenModel()) await list(signal);
}

async function refresh() {
  const sent = key.value;
  const failure = await list().catch((error) => error);
  if (key.value !== sent) return;
  clearTimeout(retry);
  if (!failure) return clearProblems(connection);
  const error = explain(failure);
  problem.textContent = error instanceof FieldError ? "" : error.message;
  if (error instanceof FieldError) error.mark();
  else retry = setTimeout(refresh, RETRY_MS);
}

export function watchModels() {
  addEventListener("focus", refresh); // adapters come and go
  key.addEventListener("input", () => clearProblems(connection));
  key.addEventListener("change", refresh);
  connection.addEventListener("submit", (event) => event.preventDefault());
  refresh();
}
