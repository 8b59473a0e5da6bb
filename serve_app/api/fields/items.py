"""The `input` of the Responses API, as chat messages."""

from dataclasses import dataclass, field
from typing import Any

from logprobe_workers.messages.errors import RequestError
from serve_app.api.fields.body import validate
from serve_app.api.fields.messages import MOST_MESSAGES, Message
from serve_app.api.fields.tools import CalledFunction

_TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "reasoning_text"), "text")
_TEXT_KEYS["refusal"] = "refusal"


@dataclass
class _Turn:
    """One message, which the assistant may have made of reasoning, a text and calls."""

    place: int
    first: dict[str, Any]
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)

    def takes(self, part: dict[str, Any]) -> bool:
        """A text ends the turn for all but calls. After a call it goes on, as results are owed."""
        if not part["role"] == self.first["role"] == "assistant":
            return False
        return bool(self.calls) or not (
            self.texts and (part.get("content") or part.get("reasoning"))
        )

    def add(self, part: dict[str, Any]) -> None:
        self.texts += filter(None, [part.get("content")])
        self.thoughts += filter(None, [part.get("reasoning")])
        self.calls += filter(None, [part.get("call")])

    def message(self) -> Message:
        joined = {"content": "\n\n".join(self.texts), "reasoning": "\n\n".join(self.thoughts)}
        return validate(Message, self.first | joined | {"tool_calls": self.calls})


def as_messages(items: list[Any]) -> list[tuple[int, Message]]:
    """Returns the messages, each with the place of its first item."""
    if len(items) > MOST_MESSAGES:
        raise RequestError(
            f"`input` has {len(items)} items; the limit is {MOST_MESSAGES}.", "input"
        )
    turns: list[_Turn] = []
    for place, item in enumerate(items):
        try:
            part = _part(item)
        except (ValueError, RequestError) as error:
            raise RequestError(f"`input[{place}]`: {error}", "input") from None
        if not (turns and turns[-1].takes(part)):
            turns.append(_Turn(place, part))
        turns[-1].add(part)
    return [(turn.place, turn.message()) for turn in turns]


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
