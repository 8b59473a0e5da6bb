// What was typed and chosen returns after a reload.

import { keep, tab } from "./keeping.js";

const key = document.getElementById("key");
const controls = [...document.querySelectorAll("input[name], select, textarea")];
const isTicked = (control) => ["checkbox", "radio"].includes(control.type);
const nameOf = (control) =>
  [control.closest("section, header").id, control.name, control.type === "radio" && control.value].join();

function save() {
  const open = controls.filter((control) => control !== key);
  return Object.fromEntries(open.map((c) => [nameOf(c), isTicked(c) ? c.checked : c.value]));
}

function restore(values) {
  for (const control of controls.filter((control) => nameOf(control) in values)) {
    const value = values[nameOf(control)];
    // The server has not listed its models yet.
    if (value && "models" in control.dataset) control.add(new Option(value, value));
    control[isTicked(control) ? "checked" : "value"] = value;
  }
}

if (keep("controls", save, restore)) {
  document.getElementById("storage-error").textContent = "What you typed was too large for the browser to keep.";
}

// The key is kept apart, so that it never moves to the database, which outlives the tab.
key.value = tab.get("key") ?? key.value;
tab.set("key", key.value);
key.addEventListener("input", () => tab.set("key", key.value));
