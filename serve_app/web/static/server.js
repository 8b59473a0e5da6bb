// The server's public routes. Paths are relative, so the page also works under a path prefix.

const MOST_ARGUMENT_BYTES = 100_000; // Linux takes 128 KiB in one argument
const UNREACHABLE = "The server cannot be reached. Check that it is running.";
const BROKEN_OFF = "The connection closed before the reply was complete.";
const FOREIGN = "Something other than logprobe answered, such as a proxy or a sign-in page. Check the server's address.";

/** A request that did not succeed. `facts` are its status and the server's `code` and `param`. */
export class Failure extends Error {
  constructor(message, facts = {}) {
    super(message);
    Object.assign(this, facts);
  }

  /** Whether the same request may succeed later. */
  get mayPass() {
    return !(this.status >= 400 && this.status < 500) || [408, 429].includes(this.status);
  }
}

const key = () => document.getElementById("key").value.trim();
export const chosenModel = () => document.getElementById("model").value || undefined;

/** A request to the chosen model, as data: it can be sent, or written as a curl command. */
export function request(path, fields) {
  return { path, body: { model: chosenModel(), ...fields } };
}

/** `tools` is JSON already, and goes as it was typed. Parsed and written again, it would reach the
 * model with 1 for 1.0, with large integers rounded, and with numbered keys in another order. */
function asJson({ tools, ...fields }) {
  const json = JSON.stringify(fields);
  return tools ? `${json.slice(0, -1)},"tools":${tools}}` : json;
}

async function send({ path, body }, signal) {
  // No header can carry such a key.
  if (/[^ -~]/.test(key())) throw new Failure("The key is not ASCII.", { code: "invalid_api_key" });
  const headers = key() ? { authorization: `Bearer ${key()}` } : {};
  const options = body && {
    method: "POST",
    headers: { ...headers, "content-type": "application/json" },
    body: asJson(body),
  };
  const response = await fetch(path, { headers, signal, ...options }).catch(() => {
    throw new Failure(UNREACHABLE);
  });
  const { ok, status } = response;
  if (ok && /json|event-stream/.test(response.headers.get("content-type"))) return response;
  if (ok) throw new Failure(FOREIGN);
  const { message, code, param } = (await response.json().catch(() => null))?.error ?? {};
  if (message) throw new Failure(message, { status, code, param });
  const words = `Something in front of the server, such as a proxy, answered with status ${status}.`;
  throw new Failure(`${words} Check that the server is running.`, status === 413 ? { status } : {});
}

export async function call(asked, signal) {
  return (await send(asked, signal)).json().catch(() => {
    throw new Failure(BROKEN_OFF);
  });
}

/** A streamed reply: its `events`, and the names of the fields that the server `ignored`. */
export async function stream(asked, signal) {
  const { headers, body } = await send(asked, signal);
  const ignored = headers.get("x-ignored-fields")?.split(", ") ?? [];
  return { ignored, events: events(body, signal) };
}

async function* events(body, signal) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new Failure(BROKEN_OFF);
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield parseEvent(line.slice("data: ".length));
    }
  }
}

function parseEvent(text) {
  let event;
  try {
    event = JSON.parse(text);
  } catch {
    throw new Failure(BROKEN_OFF);
  }
  if (event.error) throw new Failure(event.error.message, { code: event.error.code });
  return event;
}

/** One result may take several requests, and an adapter can be replaced between them.
 * A stored reply may have no fingerprint. */
export function checkSameModel(fingerprint, { model, system_fingerprint }) {
  if (!fingerprint || system_fingerprint === fingerprint) return;
  const words = `The server's ${model} has changed, so its figures would not fit the earlier ones.`;
  throw new Failure(words, { status: 409 });
}

/** The key stays out of the command, which people paste in public. */
export function asCurl({ path, body }) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const json = asJson(body);
  const isShort = new Blob([json]).size <= MOST_ARGUMENT_BYTES;
  return [
    `curl ${body.stream ? "-N " : ""}${quote(new URL(path, document.baseURI).href)}`,
    ...(key() ? ['-H "Authorization: Bearer $LOGPROBE_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    isShort ? `-d ${quote(json)}` : `--data-binary @- <<'JSON'\n${json}\nJSON`,
  ].join(" \\\n  ");
}
