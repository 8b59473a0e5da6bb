// Starts the page, and shows the view that the address names.

import "./controls.js"; // first, since results are compared with the forms
import "./chat.js";
import "./choices.js";
import "./inspect.js";
import { startKeeping } from "./keeping.js";
import { watchModels } from "./models.js";

const links = [...document.querySelectorAll("nav a")];

function showView() {
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.setAttribute("aria-current", link === current ? "page" : "false");
    document.querySelector(`${link.hash}-view`).hidden = link !== current;
  }
}

addEventListener("hashchange", showView);
showView();
startKeeping();
watchModels();
