// What the three views share: one request at a time, Stop, errors and the kept result.

import { button } from "./dom.js";
import { check, clearProblems, FieldError } from "./fields.js";
import { keep } from "./keeping.js";
import { Origin } from "./origin.js";

export class View {
  #running = null;
  #origin = null;

  /** `submit(signal, inputs)` answers the form. `draw` shows `state`, which is plain data, or null.
   * Where a result is that of the form as a whole, `inputs` and `onFold` are for its `Origin`. */
  constructor(name, { submit, draw, inputs, onFold }) {
    this.name = name;
    this.draw = draw;
    this.state = null;
    this.root = document.getElementById(`${name}-view`);
    this.form = this.root.querySelector("form");
    this.fields = this.form.elements;
    this.result = this.root.querySelector(".result");
    if (inputs) this.#origin = new Origin(this.result, inputs, onFold);
    this.error = this.root.querySelector(".error");
    this.stopButton = button("Stop", () => this.stop(), { class: "stop" });
    this.#showBusy(false);
    this.form.append(this.stopButton);
    this.form.addEventListener("input", (event) => clearProblems(event.target.parentElement));
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      clearProblems(this.form);
      this.#origin?.foldIfOutdated();
      try {
        check(this.fields);
      } catch (problem) {
        return problem.show();
      }
      this.run((signal) => submit(signal, inputs?.()));
    });
    this.form.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.form.requestSubmit();
    });
  }

  restore() {
    const isLost = keep(
      this.name,
      () => ({ state: this.state, inputs: this.#origin?.inputs }),
      (saved) => this.show(saved?.state ?? null, saved?.inputs),
    );
    if (isLost) this.error.textContent = "The last result was too large for this tab to keep.";
  }

  /** `inputs` are those that `submit` was given. */
  show(state, inputs = {}) {
    this.state = state;
    if (this.#origin) this.#origin.inputs = inputs;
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
      running.abort(); // or a stream that the work gave up would run on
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
