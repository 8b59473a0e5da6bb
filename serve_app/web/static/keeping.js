// Work survives a reload, and leaving for another page, in the tab's own storage. None is in a link.

const PLACE = `logprobe-1:${location.pathname}:`;
const LOST = "lost";

/** Restores now, and saves whenever the page is left. Returns whether something did not fit.
 * What is too large is tried again without its alternatives, which are nine tenths of it. */
export function keep(name, save, restore) {
  const lean = (key, value) => (["top_logprobs", "top_probs"].includes(key) && value?.map ? [] : value);
  const forms = [() => JSON.stringify(save()), () => JSON.stringify(save(), lean), () => LOST];
  const store = () =>
    forms.some((form) => {
      try {
        sessionStorage.setItem(PLACE + name, form());
        return true;
      } catch {
        return false;
      }
    });
  let saved = null;
  try {
    saved = sessionStorage.getItem(PLACE + name);
  } catch {
    return false; // the browser allows no storage
  }
  if (saved && saved !== LOST) restore(JSON.parse(saved));
  addEventListener("pagehide", store);
  document.addEventListener("visibilitychange", store);
  return saved === LOST;
}

const controls = [...document.querySelectorAll("input, select, textarea")];
const isTicked = (control) => ["checkbox", "radio"].includes(control.type);
const nameOf = (control) =>
  [control.closest("section, header").id, control.name, control.type === "radio" && control.value].join();

keep(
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
