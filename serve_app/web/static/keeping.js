// Work survives a reload, and leaving for another page, in the tab's own storage. None is in a link.

const PLACE = `logprobe-1:${location.pathname}:`;
const LOST = "lost";

const kept = new Map(); // name -> the function that gives its data, the most precious first

/** Restores now, and saves whenever the page is left. Returns whether it did not fit last time.
 * Where room is short, what was given to `keep` first is saved first. */
export function keep(name, save, restore) {
  let saved = null;
  try {
    saved = sessionStorage.getItem(PLACE + name);
  } catch {
    return false; // the browser allows no storage
  }
  kept.set(name, save);
  if (saved && saved !== LOST) restore(JSON.parse(saved));
  return saved === LOST;
}

/** Everything is first saved without its alternatives, which are nine tenths of a result, so that
 * these never take the room of anything else. A form that does not fit leaves the one before. */
function store() {
  const lean = (key, value) => (["top_logprobs", "top_probs"].includes(key) && value?.map ? [] : value);
  const forms = [() => LOST, (save) => JSON.stringify(save(), lean), (save) => JSON.stringify(save())];
  for (const form of forms) {
    for (const [name, save] of kept) {
      try {
        sessionStorage.setItem(PLACE + name, form(save));
      } catch {
        continue;
      }
    }
  }
}

addEventListener("pagehide", store);
document.addEventListener("visibilitychange", store);

const controls = [...document.querySelectorAll("input, select, textarea")];
const isTicked = (control) => ["checkbox", "radio"].includes(control.type);
const nameOf = (control) =>
  [control.closest("section, header").id, control.name, control.type === "radio" && control.value].join();

const areControlsLost = keep(
  "controls",
  () => Object.fromEntries(controls.map((c) => [nameOf(c), isTicked(c) ? c.checked : c.value])),
  (values) => {
    for (const control of controls.filter((control) => nameOf(control) in values)) {
      const value = values[nameOf(control)];
      // The server has not listed its models yet.
      if (value && "models" in control.dataset) control.add(new Option(value, value));
      control[isTicked(control) ? "checked" : "value"] = value;
    }
  },
);
if (areControlsLost) {
  document.getElementById("storage-error").textContent = "What you typed was too large for this tab to keep.";
}
