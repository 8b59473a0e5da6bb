// The frame around the views: navigation, the model picker and the API key.

import "./chat.js";
import "./choices.js";
import "./inspect.js";
import { call } from "./server.js";

const links = [...document.querySelectorAll("nav a")];

function showView() {
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.setAttribute("aria-current", link === current ? "page" : "false");
    document.querySelector(`${link.hash}-view`).hidden = link !== current;
  }
}

async function listModels() {
  const picker = document.getElementById("model");
  const problem = document.getElementById("connection-error");
  try {
    const { data } = await call({ path: "v1/models" });
    picker.replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === picker.value)));
    problem.textContent = "";
  } catch (error) {
    problem.textContent = error.message;
  }
}

addEventListener("hashchange", showView);
document.getElementById("key").addEventListener("change", listModels);
document.getElementById("connection").addEventListener("submit", (event) => event.preventDefault());
showView();
listModels();
