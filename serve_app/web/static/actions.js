// The row of buttons under a result.

import { button, element } from "./dom.js";
import { asCurl } from "./server.js";

/** `requests` are the very ones that the result came from. */
export function actions(requests, ...others) {
  const command = element("pre", { class: "command" });
  const copy = button("Copy as curl", async () => {
    command.textContent = requests.map(asCurl).join("\n");
    try {
      await navigator.clipboard.writeText(command.textContent);
      copy.textContent = "Copied";
      setTimeout(() => (copy.textContent = "Copy as curl"), 1500);
    } catch {
      // Browsers keep the clipboard from pages served over plain HTTP by another machine.
      getSelection().selectAllChildren(command);
    }
  });
  return [element("div", { class: "actions" }, copy, ...others), command];
}

/** The key N presses the one of these that was last used, or else the view's last. */
export function surpriseButton(text, label = "Next most surprising") {
  return button(label, () => text.visitNextSurprise(), {
    class: "surprise",
    "aria-keyshortcuts": "N",
  });
}

addEventListener("keydown", (event) => {
  const isPlain = !(event.ctrlKey || event.metaKey || event.altKey);
  if (!isPlain || event.key.toLowerCase() !== "n") return;
  if (event.target.matches("textarea, select, input:not([type=radio], [type=checkbox])")) return;
  const scope = event.target.closest(".card") ?? document.querySelector("section:not([hidden])");
  [...scope.querySelectorAll(".surprise")].findLast((node) => node.checkVisibility())?.click();
});
