// The browser's IndexedDB, for texts that are too large for the tab's own storage.

const STORE = "texts";
// Nothing tells a closed tab from one that the browser has put to sleep, so only age can.
const LIFETIME_MS = 7 * 24 * 3600 * 1000;

const opened = new Promise((resolve, reject) => {
  const opening = indexedDB.open("logprobe");
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE).createIndex("expires", "expires");
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

/** Resolves to what `work(store)` returns, once its transaction is complete. */
async function transact(mode, work) {
  const transaction = (await opened).transaction(STORE, mode);
  const result = work(transaction.objectStore(STORE));
  transaction.commit(); // at once, since the page may be about to go
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export async function read(key) {
  return (await transact("readonly", (store) => store.get(key))).result?.text;
}

/** `changes` are pairs of a key and its text, or null to delete it. */
export function write(changes) {
  return transact("readwrite", (store) => {
    for (const [key, text] of changes) {
      if (text === null) store.delete(key);
      else store.put({ text, expires: Date.now() + LIFETIME_MS }, key);
    }
  });
}

export async function deleteExpired() {
  const past = IDBKeyRange.upperBound(Date.now());
  const { result: keys } = await transact("readonly", (store) => store.index("expires").getAllKeys(past));
  if (keys.length) await write(keys.map((key) => [key, null]));
}
