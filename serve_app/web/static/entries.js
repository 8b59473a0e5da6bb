// Reading the server's token entries.

/** The request fields that give an entry all that the page shows. */
export const VIEWS = { token_details: true, top_p_logprobs: true };
export const ALTERNATIVES = 10;

/** Without the members of its nucleus, which the page does not list. */
export const slim = ({ top_p_logprobs, ...entry }) => entry;

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

export const textOf = (entries) => decoder.decode(Uint8Array.from(entries.flatMap((entry) => entry.bytes)));

/** Whether two texts differ by more than SentencePiece's added spaces and Unicode's normal forms. */
export function differ(...texts) {
  const [first, second] = texts.map((text) => text.normalize("NFKC").replaceAll(" ", ""));
  return first !== second;
}

/** One token's text; bytes that are only part of a character are written \xNN. */
export function nameOf({ bytes, token }) {
  try {
    const strict = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
    return strict.decode(Uint8Array.from(bytes)) || token;
  } catch {
    const spell = (byte) => (byte < 0x80 ? String.fromCharCode(byte) : `\\x${byte.toString(16)}`);
    return bytes.map(spell).join("");
  }
}

export const isContinuation = (byte) => byte >> 6 === 0b10;

/** Whether `next` carries on a UTF-8 character that `entries` leave unfinished. */
export function continuesCharacter(entries, next) {
  const bytes = entries.flatMap((entry) => entry.bytes);
  const start = bytes.findLastIndex((byte) => !isContinuation(byte));
  if (start < 0 || !isContinuation(next.bytes[0])) return false;
  const length = Math.clz32(~bytes[start] << 24); // a first byte's leading ones
  return bytes.length - start < length;
}

/** `stage` is "before" sampling (the model's own distribution) or "after". NaN if unscored. */
export function logprobOf(entries, stage = "before") {
  const value = (entry) => (stage === "after" ? Math.log(entry.prob) : (entry.logprob ?? NaN));
  return entries.reduce((sum, entry) => sum + value(entry), 0);
}
