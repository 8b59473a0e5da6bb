// The frame around the views: navigation, the model picker and the API key.

import "./chat.js";
import "./choices.js";
import "./inspect.js";
import { call } from "./server.js";

const RETRY_MS = 2000; // while the server is starting

let retry;
const links = [...document.querySelectorAll("nav a")];

function showView() {
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.setAttribute("aria-current", link === current ? "page" : "false");
    document.querySelector(`${link.hash}-view`).hidden = link !== current;
  }
}

async function listModels() {
  const problem = document.getElementById("connection-error");
  clearTimeout(retry);
  try {
    const { data } = await call({ path: "v1/models" });
    for (const picker of document.querySelectorAll("[data-models]")) {
      const options = data.map(({ id }) => new Option(id, id, false, id === picker.value));
      picker.replaceChildren(...picker.querySelectorAll('[value=""]'), ...options);
    }
    dispatchEvent(new Event("change")); // a chosen model may be gone
    document.getElementById("against").hidden = data.length < 2;
    problem.textContent = "";
  } catch (error) {
    problem.textContent = error.message;
    if (error.code !== "invalid_api_key") retry = setTimeout(listModels, RETRY_MS);
  }
}

addEventListener("hashchange", showView);
addEventListener("focus", listModels); // adapters come and go
document.getElementById("key").addEventListener("change", listModels);
document.getElementById("connection").addEventListener("submit", (event) => event.preventDefault());
showView();
listModels();
