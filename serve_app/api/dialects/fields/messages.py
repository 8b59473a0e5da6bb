"""Chat messages in a body, and the fields that say how the template renders them."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, ValidationInfo, field_validator, model_validator

from logprobe_workers.messages.errors import invalid
from logprobe_workers.text.chat.conversation import Conversation, with_thinking
from logprobe_workers.text.requests import TokenizerInfo
from serve_app.api.dialects.fields.content import (
    Content,
    ignored_in_image,
    images_in,
    is_image,
    parse_content,
)
from serve_app.api.dialects.fields.grammar import unenforced
from serve_app.api.dialects.fields.tools import ToolCall, Tools
from serve_app.api.http.body import Fields
from serve_app.api.http.request_log import current_request
from serve_app.api.planning.requests import ToolChoice
from serve_app.api.planning.tool_calls import is_constrained, parameters_of
from serve_app.api.replies.lazy_json import Json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MOST_MESSAGES = 65_536
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")


def part_text(part: Any, _: int) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "refusal") or not isinstance(text := part.get(kind), str):
        raise ValueError(f"only `text` and `image_url` parts are supported, not {str(kind)[:40]!r}")
    return text


def _parse_content(value: Any, info: ValidationInfo) -> Content:
    return parse_content(value, part_text).checked_for(info.data.get("role"))


class Message(Fields):
    role: str = Field(min_length=1, max_length=64, examples=["system", "user", "assistant"])
    content: Annotated[
        Content, PlainValidator(_parse_content, json_schema_input_type=str | list[Json])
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

    def ignored_inside(self, data: Json) -> Iterator[str]:
        yield from super().ignored_inside(data)
        if self.tool_call_id is not None and self.role != "tool":
            yield "tool_call_id"
        if self.refusal and self.role != "assistant":
            yield "refusal"
        for name in _THOUGHT_FIELDS:
            if data.get(name) and data[name] != self._thought:
                yield name
        for part in data["content"] if isinstance(data.get("content"), list) else ():
            others = (key for key in part if key not in ("type", part["type"]))
            yield from (
                f"content.{k}" for k in (ignored_in_image(part) if is_image(part) else others)
            )

    @property
    def _thought(self) -> str | None:
        given = (
            [getattr(self, name) for name in _THOUGHT_FIELDS] if self.role == "assistant" else ()
        )
        return next((text for text in given if text and isinstance(text, str)), None)

    def turn(self) -> Json:
        refusal = self.refusal if self.role == "assistant" else None
        turn = {"role": self.role, "content": "\n".join(filter(None, (self.content.text, refusal)))}
        others: Json = {"name": self.name, "reasoning": self._thought}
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


class TemplateFields(Fields):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    reasoning_effort: str | None = None
    special_tokens_as_text: bool | None = None


class ToolFields(TemplateFields):
    tools: Tools = Field(default_factory=list)


def to_conversation(
    body: TemplateFields, messages: list[Message], param: str = "messages", continues: bool = False
) -> Conversation:
    """With `continues`, what follows goes on from the last message, as if the body said so."""
    if (continues := continues or bool(body.continue_final_message)) and body.add_generation_prompt:
        raise invalid("continue_final_message", "and `add_generation_prompt` cannot both be true")
    if continues and messages[-1].tool_calls:
        problem = f"would drop the calls of `{param}[{len(messages) - 1}]`, which follow its text"
        raise invalid("continue_final_message", problem)
    conversation = Conversation(
        tuple(message.turn() for message in messages),
        body.add_generation_prompt is not False and not continues,
        continues,
        template_variables(body.chat_template_kwargs, body.reasoning_effort),
        tuple(body.tools) if isinstance(body, ToolFields) else (),
        param=param,
        images=images_in((message.content for message in messages), param),
    )
    return check_results(conversation)


def template_variables(given: Json, effort: str | None) -> Json:
    if effort is None:
        return given
    return {"reasoning_effort": effort} | with_thinking(given, effort != "none")


def check_results(conversation: Conversation) -> Conversation:
    """Refuses a result for a call that was never made. Stored calls and results may lack ids."""
    called: set[str | None] = set()
    for index, turn in enumerate(conversation.messages):
        called.update([call.get("id") for call in turn.get("tool_calls", ())])
        if "tool_call_id" in turn and called.isdisjoint((turn["tool_call_id"], None)):
            param = conversation.param_of(index, "tool_call_id")
            raise invalid(param, "must name the id of an earlier call")
    return conversation


def note_unrendered(source: object, info: TokenizerInfo, field: str = "messages") -> None:
    """Adds to `x-ignored-fields` the tools and calls of which the chat template knows nothing."""
    if isinstance(source, Conversation):
        ignored = current_request().ignored
        if source.tools and not info.shows_tools:
            ignored.append("tools")
        if not info.shows_calls and any("tool_calls" in turn for turn in source.messages):
            ignored.append(f"{field}.tool_calls")


def unenforced_in_tools(choice: ToolChoice, field: str) -> Iterator[str]:
    for tool in choice.tools:
        if is_constrained(tool, choice):
            yield from unenforced(field, parameters_of(tool))
