"""Puts tools, calls and system messages into the forms that stricter chat templates insist on."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from logprobe_workers.text.chat.conversation import Json

SYSTEM_ROLES = ("system", "developer")
_NO_PARAMETERS = {"type": "object", "properties": {}}


def with_arguments(call: Json, as_text: bool) -> Json:
    """Returns the call with its arguments as an object, or as the JSON text that was sent."""
    call = dict(call)
    sent = call.pop("arguments_text", None)
    if not as_text:
        return call
    text = sent or json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def function_of(tool: Json) -> Json:
    """A tool's name, description and parameters, whether or not it has OpenAI's wrapper."""
    function: Json | None = tool.get("function")
    return {k: v for k, v in tool.items() if k != "type"} if function is None else function


def wrapped(tool: Json) -> Json:
    return {"type": "function", "function": function_of(tool)}


def with_defaults(tool: Json) -> Json:
    """Adds the keys that some templates require, though OpenAI's API does not."""
    given = {key: value for key, value in function_of(tool).items() if value is not None}
    usual = {"description": "", "parameters": _NO_PARAMETERS}
    return wrapped(given | {key: value for key, value in usual.items() if key not in given})


def with_one_text(message: Json) -> Json:
    """Joins a thought and the text beside a call, since gpt-oss's template has room for one."""
    if not (message.keys() >= {"tool_calls", "reasoning"} and message["content"]):
        return message
    return message | {"reasoning": f"{message['reasoning']}\n\n{message['content']}", "content": ""}


def with_call_ids(messages: Iterable[Json]) -> Iterator[Json]:
    """Gives an id to each call and result that lacks one. Such a result answers the first open
    call of the latest turn that has its name, or without a name the first of all."""
    count, answered = 0, set[str]()
    waiting: dict[str | None, deque[str]] = defaultdict(deque)
    for message in messages:
        if "tool_calls" in message:
            calls, waiting, answered = [], defaultdict(deque), set()
            for call in message["tool_calls"]:
                count += 1
                # Mistral's templates insist on nine characters.
                calls.append(call := call | {"id": call.get("id") or f"c{count:08}"})
                for name in (None, call["function"]["name"]):
                    waiting[name].append(call["id"])
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            ids = waiting.get(message.get("name"), waiting[None])
            while ids and ids[0] in answered:
                ids.popleft()
            if call_id := message.get("tool_call_id") or (ids[0] if ids else None):
                answered.add(call_id)
                message = message | {"tool_call_id": call_id}
        yield message


def with_one_system_message(messages: Sequence[Json], end: int) -> list[Json]:
    """Joins the system and developer messages before `end` into one, which comes first."""
    given = [turn for turn in messages[:end] if turn["role"] in SYSTEM_ROLES]
    others = [turn for turn in messages[:end] if turn["role"] not in SYSTEM_ROLES]
    content = "\n\n".join(filter(None, (turn["content"] for turn in given)))
    return [given[0] | {"content": content}, *others, *messages[end:]]
