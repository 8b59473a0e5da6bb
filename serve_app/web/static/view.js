// What the three views share: one request at a time, its status, errors and the kept result.

import { check, clearProblems, FieldError } from "./fields.js";
import { keep, store } from "./keeping.js";
import { needModel } from "./models.js";
import { Origin } from "./origin.js";
import { explain } from "./problems.js";
import { Status } from "./status.js";
import { upgrade } from "./upgrade.js";

export class View {
  /** Resolves once the form holds all that it was given: a file takes a moment to read. */
  whenReady = Promise.resolve();
  #running = null;
  #ended = Promise.resolve();
  #origin = null;

  /** `submit(signal, inputs)` answers the form, while the status says `doing`. `draw` shows `state`,
   * which is plain data, or null. Where a result is that of the form as a whole, `inputs` and `onFold`
   * are for its `Origin`. */
  constructor(name, { submit, doing, draw, inputs, onFold }) {
    this.name = name;
    this.draw = draw;
    this.state = null;
    this.root = document.getElementById(`${name}-view`);
    this.form = this.root.querySelector("form");
    this.fields = this.form.elements;
    this.result = this.root.querySelector(".result");
    if (inputs) this.#origin = new Origin(this.result, inputs, onFold);
    this.status = new Status(this.root, () => this.#running?.abort());
    this.root.setAttribute("aria-busy", false);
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
      const answer = async (signal) => {
        await this.whenReady;
        await needModel(signal);
        await submit(signal, inputs?.());
      };
      this.run(answer, doing, () => this.form.requestSubmit());
    });
    this.form.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.form.requestSubmit();
    });
    // What was wrong with one model says nothing of the next.
    document.getElementById("model").addEventListener("change", () => {
      clearProblems(this.form);
      if (!this.#running) this.status.clear();
    });
    addEventListener("keydown", (event) => this.#stopOnEscape(event), { capture: true });
  }

  /** `mend(state)` may change the state before it is shown. */
  restore(mend) {
    const restore = (saved) => {
      if (!saved) return;
      const { state, inputs } = "state" in saved ? saved : upgrade[this.name](saved, this.#origin?.read());
      if (state) mend?.(state);
      this.show(state, inputs);
    };
    const isLost = keep(this.name, () => ({ state: this.state, inputs: this.#origin?.inputs }), restore);
    if (isLost) this.status.failed("The last result was too large for the browser to keep.");
  }

  /** `inputs` are those that `submit` was given. */
  show(state, inputs = {}) {
    this.state = state;
    if (this.#origin) this.#origin.inputs = inputs;
    // Nodes that are drawn again stay in place, or a long chat would be laid out anew with each message.
    const nodes = this.draw(state);
    let same = 0;
    while (nodes[same] && nodes[same] === this.result.children[same]) same++;
    for (const node of [...this.result.children].slice(same)) node.remove();
    this.result.append(...nodes.slice(same));
  }

  /** Runs `work(signal)` once whatever is running has stopped and tidied up. The status says `doing`.
   * After a failure that may pass, it offers the error's own `retry`, or else the one given here. */
  async run(work, doing, retry = () => this.run(work, doing)) {
    this.#running?.abort();
    const running = (this.#running = new AbortController());
    clearProblems(this.form);
    if (doing) this.status.working(doing);
    else this.status.clear();
    this.root.setAttribute("aria-busy", true);
    const attempt = this.#ended.then(async () => {
      running.signal.throwIfAborted();
      await work(running.signal);
    });
    const failure = await (this.#ended = attempt.catch((error) => error));
    const isStopped = failure && running.signal.aborted;
    running.abort(); // or a stream that the work gave up would run on
    if (this.#running === running) await store();
    if (this.#running !== running) return;
    this.#running = null;
    this.status.clear();
    if (isStopped) this.status.stopped();
    else if (failure) this.#report(failure, failure.retry ?? retry);
    this.root.setAttribute("aria-busy", false);
  }

  #report(failure, retry) {
    const error = explain(failure, this.form);
    if (error instanceof FieldError) error.show();
    else this.status.failed(error.message, error.mayPass ? retry : undefined);
  }

  #stopOnEscape(event) {
    if (event.key !== "Escape" || event.isComposing || this.root.hidden || !this.#running) return;
    event.stopPropagation(); // it would also close a token's details
    this.#running.abort();
  }
}
