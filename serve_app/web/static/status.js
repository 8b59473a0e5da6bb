// A bar that is always in sight: what is running, that it was stopped, or why it failed.

import { button, element } from "./dom.js";

export class Status {
  #words = element("p", { class: "progress", role: "status" });
  #error = element("p", { class: "error", role: "alert" });
  #onRetry = null;
  #retry = button("Try again", () => this.#onRetry(), { class: "primary" });
  #dismiss = button("Dismiss", () => this.clear());
  #stop;

  constructor(root, onStop) {
    this.#stop = button("Stop", onStop, { class: "stop", "aria-keyshortcuts": "Escape" });
    const parts = [this.#words, this.#error, this.#retry, this.#dismiss, this.#stop];
    this.node = element("div", { class: "status" }, ...parts);
    root.append(this.node);
    this.clear();
  }

  working(words) {
    // A screen reader would repeat it with every token.
    if (this.#words.textContent !== words) this.#show("working", words);
  }

  stopped() {
    this.#show("stopped", "Stopped.");
  }

  failed(words, onRetry) {
    this.#show("failed", words, onRetry);
  }

  clear() {
    this.#show("idle", "");
  }

  #show(state, words, onRetry) {
    this.node.dataset.state = state;
    this.#words.textContent = state === "failed" ? "" : words;
    this.#error.textContent = state === "failed" ? words : "";
    this.#onRetry = onRetry;
    this.#retry.hidden = !onRetry;
    this.#stop.hidden = state !== "working";
    this.#dismiss.hidden = state === "working";
  }
}
