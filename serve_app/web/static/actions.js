// The buttons that take a result away: as a command, or as a file.

import { button, element } from "./dom.js";
import { download } from "./saving.js";
import { asCurl } from "./server.js";

/** The row of buttons under a result. `requests()` gives the very ones that it came from. */
export function actions(requests, ...others) {
  const command = element("pre", { class: "command" });
  const copy = button("Copy as curl", async () => {
    const text = requests().map(asCurl).join("\n");
    command.textContent = text.replace(/(;base64,[\w+/]{40})[\w+/=]{4000}[^"]*/g, "$1…"); // a picture is megabytes
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
      setTimeout(() => (copy.textContent = "Copy as curl"), 1500);
    } catch {
      // Browsers keep the clipboard from pages served over plain HTTP by another machine.
      command.textContent = text;
      getSelection().selectAllChildren(command);
    }
  });
  return [element("div", { class: "actions" }, ...others, copy), command];
}

/** `data()` gives what saved.js needs to draw the view's result. */
export function saveButton(view, data = () => view.state) {
  const save = () => download(view, data()).catch(() => view.status.failed("The file could not be made.", save));
  return button("Save as HTML", save);
}
