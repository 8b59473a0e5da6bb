// What the three views share: one request at a time, Stop, errors and "Copy as curl".

import { button, element } from "./dom.js";
import { asCurl } from "./server.js";

export class View {
  #running = null;

  /** `describe` gives the request to copy as curl; `submit` answers the form. */
  constructor(name, { describe, submit }) {
    this.root = document.getElementById(`${name}-view`);
    this.form = this.root.querySelector("form");
    this.fields = this.form.elements;
    this.result = this.root.querySelector(".result");
    this.error = this.root.querySelector(".error");
    this.stopButton = button("Stop", () => this.stop(), { hidden: "" });
    this.command = element("pre", { class: "command" });
    const copyButton = button("Copy as curl", () => this.#copy(describe(), copyButton));
    this.form.querySelector(".actions").append(copyButton, this.stopButton);
    this.form.after(this.command);
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.run(submit);
    });
    this.form.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.form.requestSubmit();
    });
  }

  stop() {
    this.#running?.abort();
  }

  /** Run `work(signal)` in place of whatever is running. */
  async run(work) {
    this.stop();
    const running = (this.#running = new AbortController());
    this.error.textContent = this.command.textContent = "";
    this.#showBusy(true);
    try {
      await work(running.signal);
    } catch (error) {
      if (!running.signal.aborted) this.error.textContent = error.message;
    } finally {
      if (this.#running === running) this.#showBusy(false);
    }
  }

  #showBusy(busy) {
    this.root.setAttribute("aria-busy", busy);
    this.stopButton.hidden = !busy;
  }

  async #copy(asked, copyButton) {
    this.command.textContent = asCurl(asked);
    try {
      await navigator.clipboard.writeText(this.command.textContent);
      copyButton.textContent = "Copied";
      setTimeout(() => (copyButton.textContent = "Copy as curl"), 1500);
    } catch {
      // Browsers keep the clipboard from pages served over plain HTTP by another machine.
      getSelection().selectAllChildren(this.command);
    }
  }
}
