// Draws a chat's turns, by the probabilities before or after sampling.

import { element, message } from "./dom.js";
import { provenance, samplerAt } from "./provenance.js";
import { legend, surpriseButton, TokenText } from "./tokens.js";

export class Transcript {
  #drawn = new Map(); // reply -> {node, text, notes, branches}, for those in sight

  /** `stages` is the switch between before and after sampling. */
  constructor(stages, details) {
    this.details = details;
    details.stage = stages.querySelector(":checked").value;
    stages.after(legend());
    stages.addEventListener("change", (event) => {
      details.stage = event.target.value;
      details.repaint();
      for (const { text } of this.#drawn.values()) text.repaint();
    });
  }

  /** `actions(turn, ...buttons)` gives what stands under a reply. `onChoose(turn, position, alternative)`
   * makes the alternatives clickable. */
  draw(turns, actions, onChoose) {
    this.details.clear();
    const before = this.#drawn;
    this.#drawn = new Map();
    return turns.map((turn) => {
      const reply = turn.replies[turn.current];
      const isSame = before.get(reply)?.branches === turn.replies.length;
      this.#drawn.set(reply, isSame ? before.get(reply) : this.#drawTurn(turn, reply, actions, onChoose));
      this.describe(reply, false);
      return this.#drawn.get(reply).node;
    });
  }

  #drawTurn(turn, reply, actions, onChoose) {
    const text = new TokenText(this.details, reply.entries, {
      onChoose: onChoose?.bind(null, turn),
      samplerOf: (position) => samplerAt(reply, position),
    });
    const notes = element("div", { class: "provenance" });
    const card = element("div", { class: "card" }, text.node, notes, ...actions(turn, surpriseButton(text)));
    const node = element("div", { class: "turn" }, message(turn), card);
    return { node, text, notes, branches: turn.replies.length };
  }

  textOf(reply) {
    return this.#drawn.get(reply).text;
  }

  describe(reply, isRunning) {
    const { notes } = this.#drawn.get(reply);
    notes.replaceChildren(...provenance(reply, isRunning));
    notes.classList.toggle("unfinished", !isRunning && !reply.finishReason);
  }
}
