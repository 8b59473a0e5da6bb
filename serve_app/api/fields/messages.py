"""Chat messages in requests."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from serve_app.api.fields.body import Fields
from workers.messages.errors import RequestError
from workers.text.requests import Conversation

_MOST_MESSAGES = 65_536


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(f"only text parts are supported, not {str(kind)[:40]!r}")
        texts.append(part[kind])
    return "\n".join(texts)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        str, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, Any]])
    ]
    name: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None

    without_effect = frozenset({"refusal", "annotations"})  # of a reply that is sent back

    def unknown_inside(self, data: dict[str, Any]) -> Iterator[str]:
        for part in data["content"] if isinstance(data["content"], list) else ():
            yield from (f"content.{key}" for key in part if key not in ("type", part["type"]))

    @field_validator("tool_calls", "function_call", "audio")
    @classmethod
    def _unsupported(cls, value: Any) -> None:
        if value:
            raise ValueError("is not supported")


Messages = Annotated[list[Message], Field(min_length=1, max_length=_MOST_MESSAGES, fail_fast=True)]


class TemplateFields(Fields):
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation(self, messages: list[Message]) -> Conversation:
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "`continue_final_message` and `add_generation_prompt` cannot both be true.",
                "continue_final_message",
            )
        return Conversation(
            tuple(
                m.model_dump(include={"role", "content", "name"}, exclude_none=True)
                for m in messages
            ),
            self.add_generation_prompt is not False and not self.continue_final_message,
            self.continue_final_message,
            self.chat_template_kwargs,
        )
