"""Puts tools, calls and instructions into the forms that stricter chat templates insist on."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Turn = dict[str, Any]

INSTRUCTING_ROLES = ("system", "developer")
_NO_PARAMETERS = {"type": "object", "properties": {}}


def with_arguments(call: Turn, as_text: bool) -> Turn:
    """The call with its arguments as an object, or as the JSON text that they were sent in."""
    call = dict(call)
    sent = call.pop("arguments_text", None)
    if not as_text:
        return call
    text = sent or json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def function_of(tool: Turn) -> Turn:
    """A tool's name, description and parameters, whether or not it has OpenAI's wrapper."""
    function: Turn | None = tool.get("function")
    return {k: v for k, v in tool.items() if k != "type"} if function is None else function


def wrapped(tool: Turn) -> Turn:
    return {"type": "function", "function": function_of(tool)}


def completed(tool: Turn) -> Turn:
    """The tool with the keys that some templates count on, though OpenAI's API does not."""
    given = {key: value for key, value in function_of(tool).items() if value is not None}
    usual = {"description": "", "parameters": _NO_PARAMETERS}
    return wrapped(given | {key: value for key, value in usual.items() if key not in given})


def with_one_text(message: Turn) -> Turn:
    """Joins a thought and the text beside a call, since gpt-oss's template has room for one."""
    if not (message.keys() >= {"tool_calls", "reasoning"} and message["content"]):
        return message
    return message | {"reasoning": f"{message['reasoning']}\n\n{message['content']}", "content": ""}


def with_call_ids(messages: Iterable[Turn]) -> Iterator[Turn]:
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
            if own := message.get("tool_call_id") or (ids[0] if ids else None):
                answered.add(own)
                message = message | {"tool_call_id": own}
        yield message


def with_one_instruction(messages: Sequence[Turn], end: int) -> list[Turn]:
    """Joins the system and developer messages before `end` into one, which comes first."""
    given = [own for own in messages[:end] if own["role"] in INSTRUCTING_ROLES]
    others = [own for own in messages[:end] if own["role"] not in INSTRUCTING_ROLES]
    content = "\n\n".join(filter(None, (own["content"] for own in given)))
    return [given[0] | {"content": content}, *others, *messages[end:]]
