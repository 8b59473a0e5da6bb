// What leaves the chat can be had back: earlier chats, and messages that got no reply.

import { button, element } from "./dom.js";
import { keep } from "./keeping.js";

const TITLE_CHARACTERS = 100;

/** Messages that got no reply, listed in `node` while `box` holds another. */
export class Unsent {
  #messages = [];

  constructor(node, box) {
    this.node = node;
    this.box = box;
    keep("unsent", () => this.#messages, (messages) => this.#show(messages));
  }

  giveBack(message) {
    if (!this.box.value) this.box.value = message;
    else if (this.box.value !== message) this.#show([...this.#messages, message]);
  }

  /** It changes places with whatever is in the box. */
  #edit(place) {
    const message = this.#messages[place];
    this.#show(this.#messages.toSpliced(place, 1, ...(this.box.value ? [this.box.value] : [])));
    this.box.value = message;
    this.box.focus();
  }

  #show(messages) {
    this.#messages = messages;
    const row = (message, place) =>
      element(
        "li",
        {},
        element("p", { class: "message", dir: "auto" }, message),
        element("p", { class: "note" }, "Not sent ", button("Edit", () => this.#edit(place))),
      );
    this.node.replaceChildren(...messages.map(row));
  }
}

/** Chats that were put aside, the latest first, listed in the `details` element `node`. */
export class EarlierChats {
  #roots = [];

  constructor(node, onOpen) {
    this.node = node;
    this.onOpen = onOpen;
  }

  /** Returns whether they did not fit into the tab's storage. */
  restore() {
    return keep("earlier-chats", () => this.#roots, (roots) => this.#show(roots));
  }

  /** `closed` joins the list, and `opened` leaves it. Either may be null. */
  swap(closed, opened) {
    this.#show([closed, ...this.#roots].filter((root) => root !== opened));
  }

  /** After a chat's only message has been given back. */
  dropEmpty() {
    this.#show(this.#roots);
  }

  #show(roots) {
    this.#roots = roots.filter((root) => root?.next);
    const row = (root) => {
      const title = [...root.next.message].slice(0, TITLE_CHARACTERS).join("");
      return element("li", {}, button(title, () => this.onOpen(root), { dir: "auto" }));
    };
    this.node.hidden = !this.#roots.length;
    this.node.querySelector("summary").textContent = `Earlier chats (${this.#roots.length})`;
    this.node.querySelector("ul").replaceChildren(...this.#roots.map(row));
  }
}
