// What leaves the chat can be had back: earlier chats, and messages that got no reply.
// A draft is {message, pictures}.

import { button, element, message } from "./dom.js";
import { keep } from "./keeping.js";

const TITLE_CHARACTERS = 100;

const isEmpty = ({ message, pictures }) => !message && !pictures.length;
const summary = ({ message, pictures }) => JSON.stringify([message, pictures.map(({ id }) => id)]);

/** The message box with its `pictures`, and in `node` the drafts that wait while it holds another. */
export class Drafts {
  #waiting = [];

  constructor(node, box, pictures) {
    this.node = node;
    this.box = box;
    this.pictures = pictures;
    const asDraft = (saved) => (typeof saved === "string" ? { message: saved, pictures: [] } : saved);
    keep("unsent", () => this.#waiting, (drafts) => this.#show(drafts.map(asDraft)));
  }

  get typed() {
    return { message: this.box.value, pictures: this.pictures.list };
  }

  set typed({ message, pictures }) {
    this.box.value = message;
    this.pictures.show(pictures);
  }

  /** It is being sent, from the box or again after a failure. */
  take(draft) {
    if (summary(this.typed) === summary(draft)) this.typed = { message: "", pictures: [] };
    this.#show(this.#waiting.filter((other) => summary(other) !== summary(draft)));
  }

  giveBack({ message, pictures = [] }) {
    const draft = { message, pictures };
    if (isEmpty(this.typed)) this.typed = draft;
    else if (summary(this.typed) !== summary(draft)) this.#show([...this.#waiting, draft]);
  }

  /** It changes places with whatever is in the box. */
  #edit(place) {
    const draft = this.#waiting[place];
    this.#show(this.#waiting.toSpliced(place, 1, ...(isEmpty(this.typed) ? [] : [this.typed])));
    this.typed = draft;
    this.box.focus();
  }

  #show(drafts) {
    this.#waiting = drafts;
    const note = (place) => element("p", { class: "note" }, "Not sent ", button("Edit", () => this.#edit(place)));
    const row = (draft, place) => element("li", {}, message(draft), note(place));
    this.node.replaceChildren(...drafts.map(row));
  }
}

/** Chats that were put aside, the latest first, listed in the `details` element `node`. */
export class EarlierChats {
  #roots = [];

  constructor(node, onOpen) {
    this.node = node;
    this.onOpen = onOpen;
  }

  /** Returns whether they did not fit into the browser's storage. */
  restore() {
    return keep("earlier-chats", () => this.#roots, (roots) => this.#show(roots));
  }

  /** `closed` joins the list, and `opened` leaves it. Either may be null. */
  swap(closed, opened) {
    this.#show([closed, ...this.#roots].filter((root) => root !== opened));
  }

  #show(roots) {
    this.#roots = roots.filter((root) => root?.next);
    const row = (root) => {
      const title = [...(root.next.message || root.next.pictures[0].name)].slice(0, TITLE_CHARACTERS).join("");
      return element("li", {}, button(title, () => this.onOpen(root), { dir: "auto" }));
    };
    this.node.hidden = !this.#roots.length;
    this.node.querySelector("summary").textContent = `Earlier chats (${this.#roots.length})`;
    this.node.querySelector("ul").replaceChildren(...this.#roots.map(row));
  }
}
