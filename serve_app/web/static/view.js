// What the three views share: one request at a time, Stop, errors and the kept result.

import { button } from "./dom.js";
import { check, clearProblems, FieldError } from "./fields.js";
import { keep } from "./keeping.js";

export class View {
  #running = null;

  /** `submit` answers the form. `draw` shows `state`, which is plain data, or null. */
  constructor(name, { submit, draw }) {
    this.name = name;
    this.draw = draw;
    this.state = null;
    this.root = document.getElementById(`${name}-view`);
    this.form = this.root.querySelector("form");
    this.fields = this.form.elements;
    this.result = this.root.querySelector(".result");
    this.error = this.root.querySelector(".error");
    this.stopButton = button("Stop", () => this.stop(), { class: "stop" });
    this.#showBusy(false);
    this.form.append(this.stopButton);
    this.form.addEventListener("input", (event) => clearProblems(event.target.parentElement));
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      clearProblems(this.form);
      try {
        check(this.fields);
      } catch (problem) {
        return problem.show();
      }
      this.run(submit);
    });
    this.form.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.form.requestSubmit();
    });
  }

  restore() {
    const isLost = keep(this.name, () => this.state, (state) => this.show(state));
    if (isLost) this.error.textContent = "The last result was too large for this tab to keep.";
  }

  show(state) {
    this.state = state;
    this.result.replaceChildren(...this.draw(state));
  }

  stop() {
    this.#running?.abort();
  }

  /** Run `work(signal)` in place of whatever is running. */
  async run(work) {
    this.stop();
    const running = (this.#running = new AbortController());
    this.error.textContent = "";
    clearProblems(this.form);
    this.#showBusy(true);
    try {
      await work(running.signal);
    } catch (error) {
      if (!running.signal.aborted) this.#explain(error);
    } finally {
      if (this.#running === running) this.#showBusy(false);
    }
  }

  #explain(error) {
    if (error.code === "context_length_exceeded") {
      const field = this.form.querySelector("textarea");
      error = new FieldError(field, field.dataset.tooLong);
    }
    if (error instanceof FieldError) error.show();
    else this.error.textContent = error.message;
  }

  #showBusy(busy) {
    this.root.setAttribute("aria-busy", busy);
    this.stopButton.hidden = !busy;
  }
}
