"""The `input` of the Responses API, as chat messages."""

from typing import Any

from serve_app.api.fields.body import validate
from serve_app.api.fields.messages import MOST_MESSAGES, Message
from serve_app.api.fields.tools import CalledFunction
from workers.messages.errors import RequestError

_TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "reasoning_text"), "text")
_TEXT_KEYS["refusal"] = "refusal"


def as_messages(items: list[Any]) -> list[tuple[int, Message]]:
    """Each with the place of its first item. The assistant's adjacent items make one turn."""
    if len(items) > MOST_MESSAGES:
        raise RequestError(
            f"`input` has {len(items)} items; the limit is {MOST_MESSAGES}.", "input"
        )
    turns: list[tuple[int, list[dict[str, Any]]]] = []
    for place, item in enumerate(items):
        try:
            part = _part(item)
        except (ValueError, RequestError) as error:
            raise RequestError(f"`input[{place}]`: {error}", "input") from None
        if not (turns and part["role"] == turns[-1][1][0]["role"] == "assistant"):
            turns.append((place, []))
        turns[-1][1].append(part)
    return [(place, validate(Message, _joined(parts))) for place, parts in turns]


def _part(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise ValueError("an item must be an object.")
    match item.get("type") or "message":
        case "message":
            if (role := item.get("role")) not in ("user", "assistant", "system", "developer"):
                raise ValueError("`role` must be user, assistant, system or developer.")
            return {"role": role, "content": _text(item.get("content"), "content")}
        case "reasoning":
            return {"role": "assistant", "reasoning": _text(item.get("content") or "", "content")}
        case "function_call":
            call = {"id": _call_id(item), "function": validate(CalledFunction, item)}
            return {"role": "assistant", "call": call}
        case "function_call_output":
            output = _text(item.get("output"), "output")
            return {"role": "tool", "tool_call_id": _call_id(item), "content": output}
        case other:
            raise ValueError(f"the type {str(other)[:40]!r} is not supported.")


def _call_id(item: dict[str, Any]) -> str:
    if not isinstance(name := item.get("call_id"), str) or not 0 < len(name) <= 1024:
        raise ValueError("`call_id` must be a text of 1 to 1024 characters.")
    return name


def _text(content: Any, name: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"`{name}` must be text, or a list of text parts.")
    texts = []
    for part in content:
        kind = str(part.get("type")) if isinstance(part, dict) else None
        if kind not in _TEXT_KEYS or not isinstance(part.get(_TEXT_KEYS[kind]), str):
            raise ValueError(f"only text parts are supported, not {str(kind)[:40]!r}.")
        texts.append(part[_TEXT_KEYS[kind]])
    return "\n".join(texts)


def _joined(parts: list[dict[str, Any]]) -> dict[str, Any]:
    texts = {key: "".join(part.get(key, "") for part in parts) for key in ("content", "reasoning")}
    return parts[0] | texts | {"tool_calls": [part["call"] for part in parts if "call" in part]}
