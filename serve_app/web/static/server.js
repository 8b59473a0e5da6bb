// The server's public routes. Paths are relative, so the page also works under a path prefix.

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
  if (/[^ -~]/.test(key())) throw new Error("The API key has a character that is not ASCII.");
  const headers = key() ? { authorization: `Bearer ${key()}` } : {};
  const options = body && {
    method: "POST",
    headers: { ...headers, "content-type": "application/json" },
    body: asJson(body),
  };
  const response = await fetch(path, { headers, signal, ...options }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const { message, code, param } = reply?.error ?? {};
  const words = message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(words), { code, param });
}

export async function call(asked, signal) {
  return (await send(asked, signal)).json();
}

/** A streamed reply: its `events`, and the names of the fields that the server `ignored`. */
export async function stream(asked, signal) {
  const { headers, body } = await send(asked, signal);
  const ignored = headers.get("x-ignored-fields")?.split(", ") ?? [];
  return { ignored, events: events(body, signal) };
}

async function* events(body, signal) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  const brokenOff = new Error("The connection closed before the reply was complete.");
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw brokenOff;
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

/** One result may take several requests, and an adapter can be replaced between them. */
export function checkSameModel(fingerprint, { model, system_fingerprint }) {
  if (system_fingerprint === fingerprint) return;
  throw new Error(`The server's ${model} has changed, so its figures would not fit the earlier ones.`);
}

/** The key stays out of the command, which people paste in public. */
export function asCurl({ path, body }) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${body.stream ? "-N " : ""}${quote(new URL(path, document.baseURI).href)}`,
    ...(key() ? ['-H "Authorization: Bearer $LOGPROBE_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quote(asJson(body))}`,
  ].join(" \\\n  ");
}
