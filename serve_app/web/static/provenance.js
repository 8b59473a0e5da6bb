// Words for how a reply came about: the settings of each part, and what the model did not see.

import { element } from "./dom.js";

const SAMPLERS = { top_p: "top-p", top_k: "top-k", min_p: "min-p" };
const ENDINGS = { null: "not finished", length: "cut at its token limit" };
const IGNORED = {
  tools: "The model did not see the tools: its chat template leaves them out.",
  "messages.tool_calls": "The model did not see the earlier calls: its chat template leaves them out.",
  reasoning_effort: "The effort changed nothing in the prompt that the model saw.",
};

/** What shapes the distribution that a part's tokens are drawn from. */
function sampler(settings) {
  const cuts = Object.entries(SAMPLERS).filter(([name]) => name in settings);
  return [
    `temperature ${settings.temperature ?? 1}`,
    ...cuts.map(([name, words]) => `${words} ${settings[name]}`),
    ...(settings.tool_choice === "required" ? ["a call required"] : []),
  ].join(", ");
}

export function samplerAt({ parts }, position) {
  return sampler(parts.findLast(({ start }) => start <= position).settings);
}

/** A line for each run of tokens that came about in one way. */
function runs({ parts, entries }, isRunning) {
  const drawn = ({ settings }) => `${sampler(settings)}, seed ${settings.seed}`;
  if (!entries[0]?.chosen && parts.length === 1) return [drawn(parts[0])];
  return parts.flatMap((part, place) => {
    const isPicked = Boolean(entries[part.start].chosen);
    const first = part.start + isPicked + 1; // people count from 1
    const last = parts[place + 1]?.start ?? (isRunning ? Infinity : entries.length);
    const range = first === last ? `Token ${first}` : `Tokens ${first} to ${last}`;
    return [
      isPicked && `Token ${part.start + 1}: picked by you`,
      first <= last && `${last === Infinity ? `From token ${first}` : range}: ${drawn(part)}`,
    ].filter(Boolean);
  });
}

export function provenance(reply, isRunning = false) {
  const { model, reasoning_effort: effort } = reply.chat.body;
  const ending = !isRunning && ENDINGS[reply.finishReason];
  const whole = [reply.model ?? model, effort && `effort ${effort}`, ending].filter(Boolean);
  const unseen = reply.ignored.map((name) => IGNORED[name] ?? `The server ignored ${name}.`);
  return [
    ...unseen.map((words) => element("p", { class: "warning" }, words)),
    element("p", { class: "note" }, [whole.join(", "), ...runs(reply, isRunning)].join("\n")),
  ];
}
