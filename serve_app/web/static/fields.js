// What is wrong with a field is said at that field, in the page's own words.

import { element } from "./dom.js";

export class FieldError extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }

  mark() {
    if (this.field.nextElementSibling?.textContent === this.message) return; // or it would be announced again
    clearProblems(this.field.parentElement);
    this.field.setAttribute("aria-invalid", "true");
    this.field.after(element("span", { class: "problem", role: "alert" }, this.message));
  }

  /** Marks the field, and leads there. */
  show() {
    this.mark();
    this.field.closest("details")?.setAttribute("open", "");
    this.field.focus();
    this.field.nextElementSibling.scrollIntoView({ block: "nearest" });
  }
}

export function clearProblems(root) {
  for (const problem of root.querySelectorAll(".problem")) problem.remove();
  for (const field of root.querySelectorAll("[aria-invalid]")) field.removeAttribute("aria-invalid");
}

export function check(fields) {
  const field = [...fields].find((field) => !field.validity.valid);
  if (!field) return;
  if (field.type !== "number") throw new FieldError(field, field.dataset.missing);
  const kind = field.step === "any" ? "a number" : "a whole number";
  const [low, high] = [field.min, field.max].map((bound) => Number(bound).toLocaleString("en"));
  throw new FieldError(field, `Use ${kind} from ${low} to ${high}.`);
}
