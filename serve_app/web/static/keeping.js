// Work survives a reload, and leaving for another page. It belongs to its tab, and is never in a link.
// What fits stays in the tab's own storage. The rest moves to the database, which all tabs share.

import * as database from "./database.js";

const PLACE = `logprobe-1:${location.pathname}:`;
const LOST = "lost";
const REWRITE_MS = 3600 * 1000; // or an open tab's unchanged work would expire
const NO_ROOM = "The browser has no room to keep all of this, so a reload would lose some. Save what you need as HTML.";
const FORBIDDEN = "The browser lets this page store nothing, so a reload would lose your work. Save what you need as HTML.";

const warning = document.getElementById("storage-error");

/** The tab's storage, which the browser may forbid. `set` returns whether the text fitted. */
export const tab = {
  get: (name) => attempt(() => sessionStorage.getItem(PLACE + name), null),
  set: (name, text) => attempt(() => !sessionStorage.setItem(PLACE + name, text), false),
  remove: (name) => attempt(() => sessionStorage.removeItem(PLACE + name)),
};

function attempt(work, otherwise) {
  try {
    return work();
  } catch {
    return otherwise;
  }
}

// A duplicated tab gets a copy of the storage. The name is only there between two pages of a tab,
// so the copy takes a new one, and never writes over the original's records.
const owner = tab.get("owner") ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
tab.remove("owner");
addEventListener("pagehide", () => tab.set("owner", owner));
addEventListener("pageshow", () => tab.remove("owner"));

const kept = new Map(); // name -> the function that gives its data, the most precious first
const found = new Map(); // name -> its text in the database, until it is restored
const written = new Map(); // name -> text, of this tab's records
// The latest `store`, and the `time` of the oldest record.
let last = { texts: null, done: Promise.resolve(), time: 0 };
const moved = JSON.parse(tab.get("moved")) ?? { names: [] };
for (const name of moved.names) {
  found.set(name, await database.read(`${moved.owner}:${name}`).catch(() => undefined));
  if (moved.owner === owner) written.set(name, null);
}

/** Restores now, and saves with every `store`. Returns whether it could not be kept last time. */
export function keep(name, save, restore) {
  const saved = found.get(name) ?? tab.get(name);
  found.delete(name);
  kept.set(name, save);
  if (saved && saved !== LOST) restore(JSON.parse(saved));
  return saved === LOST;
}

/** Saves everything. The database is slower than a page that goes, so this is also called after each request. */
export function store() {
  const texts = new Map([...kept].map(([name, save]) => [name, JSON.stringify(save())]));
  const isSame = [...texts].every(([name, text]) => last.texts?.get(name) === text);
  const isOld = Date.now() - last.time > REWRITE_MS;
  if (isSame && !isOld) return last.done;
  const done = moveToDatabase(fillTab(texts), isOld);
  last = { texts, time: isOld ? Date.now() : last.time, done: last.done.then(() => done) };
  return last.done;
}

/** Makes the tab's records those of `large`. An unchanged one is written again only if they are old. */
async function moveToDatabase(large, isOld) {
  const changes = [...written.keys()].filter((name) => !large.has(name)).map((name) => [name, null]);
  for (const [name] of changes) written.delete(name);
  for (const [name, text] of large) {
    if (written.get(name) === text && !isOld) continue;
    written.set(name, text);
    changes.push([name, text]);
  }
  if (!changes.length) return;
  const records = changes.map(([name, text]) => [`${owner}:${name}`, text]);
  try {
    await database.write(records);
    warning.textContent = "";
  } catch {
    for (const [name] of changes) written.delete(name);
    last.texts = null;
    database.write(records.map(([key]) => [key, null])).catch(() => {}); // or older work would return
    warning.textContent = large.size ? NO_ROOM : "";
  }
}

/** Puts the texts into the tab's storage, and returns those that did not fit. Should the database
 * fail, these return without their alternatives, which are nine tenths of a result. */
function fillTab(texts) {
  const lean = (key, value) => (["top_logprobs", "top_probs"].includes(key) && value?.map ? [] : value);
  const setAll = (form) => [...kept.keys()].filter((name) => !tab.set(name, form(name)));
  setAll(() => LOST);
  noteMoved(kept.keys()); // reserves its room
  let large = setAll((name) => texts.get(name));
  if (large.length) {
    // Alternatives must never take the room of anything else.
    setAll(() => LOST);
    setAll((name) => JSON.stringify(kept.get(name)(), lean));
    large = setAll((name) => texts.get(name));
  }
  const isFindable = noteMoved(large);
  if (!isFindable) warning.textContent = FORBIDDEN;
  return new Map(isFindable ? large.map((name) => [name, texts.get(name)]) : []);
}

const noteMoved = (names) => tab.set("moved", JSON.stringify({ owner, names: [...names] }));

/** Call it once everything has been given to `keep`. */
export function startKeeping() {
  addEventListener("beforeunload", store); // early enough for the database, but phones may skip it
  addEventListener("pagehide", store);
  document.addEventListener("visibilitychange", store);
  store()
    .then(database.deleteExpired)
    .catch(() => {}); // the browser allows no database
}
