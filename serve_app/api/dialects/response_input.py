"""The `input` of the Responses API, as the turns of a conversation."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import PlainValidator

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.images import ImageFile
from serve_app.api.dialects.fields.content import parse_content
from serve_app.api.dialects.fields.messages import MOST_MESSAGES, Message
from serve_app.api.dialects.fields.tools import CalledFunction
from serve_app.api.http.body import validate
from serve_app.api.replies.lazy_json import Json

_TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "reasoning_text"), "text")
_TEXT_KEYS["refusal"] = "refusal"


@dataclass
class _Turn:
    """One message, which the assistant may have made of reasoning, a text and calls."""

    path: str  # of its first item
    first: Json
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def takes(self, part: Json) -> bool:
        """Whether the part belongs to this turn. A text ends it for all but calls. After a call it
        goes on, since the call's result must come next."""
        if not part["role"] == self.first["role"] == "assistant":
            return False
        is_text = part.get("content") or part.get("reasoning")
        return bool(self.calls) or not (self.texts and is_text)

    def add(self, part: Json) -> None:
        self.texts += filter(None, [part.get("content")])
        self.thoughts += filter(None, [part.get("reasoning")])
        self.calls += filter(None, [part.get("call")])

    def joined(self) -> Json:
        texts = {"content": "\n\n".join(self.texts), "reasoning": "\n\n".join(self.thoughts)}
        return validate(
            Message, self.first | texts | {"tool_calls": self.calls}, path=self.path
        ).turn()


_Input = tuple[dict[str, Json], tuple[Any, ...]]  # pydantic would describe an `ImageFile`


def _parse_items(items: Any) -> _Input:
    """Returns the turns, each under the path of its first item, and the files of their images."""
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list):
        raise ValueError("must be text or a list of items")
    if len(items) > MOST_MESSAGES:
        raise invalid("input", f"has {len(items)} items; the limit is {MOST_MESSAGES}")
    turns: list[_Turn] = []
    images: list[ImageFile] = []
    for index, item in enumerate(items):
        part = _part(item, path := f"input[{index}]")
        if not (turns and turns[-1].takes(part)):
            turns.append(_Turn(path, part))
        turns[-1].add(part)
        images += part.get("images", ())
    return {turn.path: turn.joined() for turn in turns}, tuple(images)


InputItems = Annotated[
    _Input, PlainValidator(_parse_items, json_schema_input_type=str | list[Json])
]


def _part(item: Any, path: str) -> Json:
    if not isinstance(item, dict):
        raise invalid(path, "must be an object")
    match item.get("type") or "message":
        case "message":
            if (role := item.get("role")) not in ("user", "assistant", "system", "developer"):
                raise invalid(f"{path}.role", "must be user, assistant, system or developer")
            return _with_content(role, item.get("content"), f"{path}.content")
        case "reasoning":
            thought = _with_content("assistant", item.get("content") or "", f"{path}.content")
            return {"role": "assistant", "reasoning": thought["content"]}
        case "function_call":
            call = {
                "id": _call_id(item, path),
                "function": validate(CalledFunction, item, path=path),
            }
            return {"role": "assistant", "call": call}
        case "function_call_output":
            output = _with_content("tool", item.get("output"), f"{path}.output")
            return output | {"tool_call_id": _call_id(item, path)}
        case other:
            raise invalid(f"{path}.type", f"is {str(other)[:40]!r}, which is not supported")


def _call_id(item: Json, path: str) -> str:
    if not isinstance(name := item.get("call_id"), str) or not 0 < len(name) <= 1024:
        raise invalid(f"{path}.call_id", "must be a text of 1 to 1024 characters")
    return name


def _with_content(role: str, given: Any, path: str) -> Json:
    def text_of(part: Any, index: int) -> str:
        kind = str(part.get("type")) if isinstance(part, dict) else None
        if kind not in _TEXT_KEYS:
            supported = "only text parts, such as 'input_text', and 'input_image' are supported"
            raise invalid(f"{path}[{index}].type", f"is {str(kind)[:40]!r}; {supported}")
        if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            raise invalid(f"{path}[{index}].{_TEXT_KEYS[kind]}", "must be text")
        return text

    content = parse_content(given, text_of, path.removeprefix("input")).checked_for(role)
    return {"role": role, "content": content.text, "images": content.images_at("input")}
