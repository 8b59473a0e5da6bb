"""Chat messages in requests."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.conversation import Conversation, with_thinking
from serve_app.api.fields.body import Fields
from serve_app.api.fields.tools import ToolCall, Tools
from serve_app.api.planning.service import ServedModel

MOST_MESSAGES = 65_536
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")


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
    role: str = Field(min_length=1, max_length=64, examples=["system", "user", "assistant"])
    content: Annotated[
        str, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, Any]])
    ]
    reasoning_content: Any = None
    reasoning: Any = None
    thinking: Any = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=4096, fail_fast=True)
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None

    without_effect = frozenset({"annotations", "parsed"})  # of a reply that is sent back

    def unknown_inside(self, data: dict[str, Any]) -> Iterator[str]:
        yield from super().unknown_inside(data)
        if self.tool_call_id is not None and self.role != "tool":
            yield "tool_call_id"
        if self.refusal and self.role != "assistant":
            yield "refusal"
        for name in _THOUGHT_FIELDS:
            if data.get(name) and data[name] != self._thought:
                yield name
        for part in data["content"] if isinstance(data.get("content"), list) else ():
            yield from (f"content.{key}" for key in part if key not in ("type", part["type"]))

    @property
    def _thought(self) -> str | None:
        given = (
            [getattr(self, name) for name in _THOUGHT_FIELDS] if self.role == "assistant" else ()
        )
        return next((text for text in given if text and isinstance(text, str)), None)

    def turn(self) -> dict[str, Any]:
        refusal = self.refusal if self.role == "assistant" else None
        turn = {"role": self.role, "content": "\n".join(filter(None, (self.content, refusal)))}
        others: dict[str, Any] = {"name": self.name, "reasoning": self._thought}
        others["tool_calls"] = [call.turn() for call in self.tool_calls] or None
        others["tool_call_id"] = self.tool_call_id if self.role == "tool" else None
        return turn | {key: value for key, value in others.items() if value is not None}

    @model_validator(mode="before")
    @classmethod
    def _a_reply_may_be_empty(cls, data: Any) -> Any:
        if (
            isinstance(data, dict)
            and data.get("role") in ("assistant", "tool")
            and data.get("content") is None
        ):
            return data | {"content": ""}
        return data

    @field_validator("role")
    @classmethod
    def _no_functions(cls, role: str) -> str:
        if role == "function":
            raise ValueError("is not supported; the result of a call has the role `tool`")
        return role

    @field_validator("tool_calls", mode="before")
    @classmethod
    def _only_the_assistant_calls(cls, calls: Any, info: ValidationInfo) -> Any:
        if calls and info.data.get("role") != "assistant":
            raise ValueError("only the assistant's turns can have calls")
        return calls or []

    @field_validator("function_call", "audio")
    @classmethod
    def _unsupported(cls, value: Any) -> None:
        if value:
            raise ValueError("is not supported")


Messages = Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]


def _check_results(messages: list[Message]) -> None:
    """Refuses a result for a call that was never made. Stored calls and results may lack ids."""
    called: set[str | None] = set()
    for place, message in enumerate(messages):
        called.update([call.id for call in message.tool_calls])
        is_named = message.role == "tool" and message.tool_call_id is not None
        if is_named and called.isdisjoint((message.tool_call_id, None)):
            param = f"messages[{place}].tool_call_id"
            raise RequestError(f"`{param}` must name the id of an earlier call.", param)


class TemplateFields(Fields):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    special_tokens_as_text: bool | None = None

    @field_validator("reasoning_effort")
    @classmethod
    def _only_none(cls, effort: str) -> str:
        name = "reasoning_effort"
        if effort != "none" and name in getattr(cls, "unsupported", ()):
            raise RequestError(f"`{name}` is not supported.", name, code="unsupported_parameter")
        return effort

    def continues(self, messages: list[Message]) -> bool:
        """Whether what follows goes on from the text of the last message."""
        return bool(self.continue_final_message)

    def conversation(self, messages: list[Message]) -> Conversation:
        if (continues := self.continues(messages)) and self.add_generation_prompt:
            raise RequestError(
                "`continue_final_message` and `add_generation_prompt` cannot both be true.",
                "continue_final_message",
            )
        if continues and messages[-1].tool_calls:
            raise RequestError(
                "`continue_final_message` would drop the last message's calls, which follow its "
                "text.",
                "continue_final_message",
            )
        variables = self.chat_template_kwargs
        if (effort := self.reasoning_effort) is not None:
            variables = {"reasoning_effort": effort} | with_thinking(variables, effort != "none")
        _check_results(messages)
        return Conversation(
            tuple(message.turn() for message in messages),
            self.add_generation_prompt is not False and not continues,
            continues,
            variables,
        )

    def takes_as_text(self, has_messages: bool = True) -> bool:
        """Whether a control token that the input spells is plain text. By default it is so in
        messages, and not in a prompt, which may be a rendered conversation."""
        return has_messages if self.special_tokens_as_text is None else self.special_tokens_as_text


class ToolFields(TemplateFields):
    tools: Tools = Field(default_factory=list)

    def conversation(self, messages: list[Message]) -> Conversation:
        return replace(super().conversation(messages), tools=tuple(self.tools))

    def left_out(self, messages: list[Message], model: ServedModel) -> list[str]:
        """The fields of which this model's chat template knows nothing."""
        has_calls = any(message.tool_calls for message in messages)
        unseen = {
            "tools": self.tools and not model.tokenizer.shows_tools,
            "messages.tool_calls": has_calls and not model.tokenizer.shows_calls,
        }
        return [name for name, is_unseen in unseen.items() if is_unseen]
