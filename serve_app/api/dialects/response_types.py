"""The Responses API: a response, its items, and the events that build them."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import ConfigDict

from serve_app.api.replies.entries import Entry
from serve_app.api.replies.lazy_json import Json, LazyList
from serve_app.api.replies.usage import InputOutputUsage

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class _Object:
    """A JSON object that has all of its keys, also those with defaults."""

    __pydantic_config__ = ConfigDict(json_schema_serialization_defaults_required=True)


@dataclass
class OutputText(_Object):
    text: str
    logprobs: LazyList[Entry]
    annotations: tuple[()] = ()
    type: Literal["output_text"] = "output_text"


@dataclass
class ReasoningText(_Object):
    text: str
    type: Literal["reasoning_text"] = "reasoning_text"


Part = OutputText | ReasoningText


@dataclass
class MessageItem(_Object):
    id: str
    status: ItemStatus
    content: list[Part]
    role: Literal["assistant"] = "assistant"
    type: Literal["message"] = "message"


@dataclass
class ReasoningItem(_Object):
    id: str
    status: ItemStatus
    content: list[Part]
    summary: tuple[()] = ()
    type: Literal["reasoning"] = "reasoning"


@dataclass
class CallItem(_Object):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str
    type: Literal["function_call"] = "function_call"


Item = MessageItem | ReasoningItem | CallItem


@dataclass
class ResponseFailure:
    code: Literal["server_error", "invalid_prompt"]
    message: str


@dataclass
class Echoed(_Object):
    """What a response repeats of its request."""

    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    metadata: Json


@dataclass
class Response(Echoed):
    id: str
    created_at: int
    model: str
    status: Literal[ItemStatus, "failed"] = "in_progress"
    output: list[Item] = field(default_factory=list)
    usage: InputOutputUsage | None = None
    error: ResponseFailure | None = None
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None = None
    object: Literal["response"] = "response"


@dataclass(kw_only=True)
class _Event(_Object):
    sequence_number: int = 0  # given when it is sent


@dataclass
class ResponseEvent(_Event):
    response: Response
    type: Literal[
        "response.created",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]


@dataclass
class ItemEvent(_Event):
    output_index: int
    item: Item
    type: Literal["response.output_item.added", "response.output_item.done"]


@dataclass
class _InItem(_Event):
    output_index: int
    item_id: str


@dataclass(kw_only=True)
class _InPart(_InItem):
    content_index: int = 0


@dataclass
class PartEvent(_InPart):
    part: Part
    type: Literal["response.content_part.added", "response.content_part.done"]


@dataclass
class TextDelta(_InPart):
    delta: str
    logprobs: LazyList[Entry]
    type: Literal["response.output_text.delta"] = "response.output_text.delta"


@dataclass
class TextDone(_InPart):
    text: str
    logprobs: LazyList[Entry]
    type: Literal["response.output_text.done"] = "response.output_text.done"


@dataclass
class ReasoningDelta(_InPart):
    delta: str
    type: Literal["response.reasoning_text.delta"] = "response.reasoning_text.delta"


@dataclass
class ReasoningDone(_InPart):
    text: str
    type: Literal["response.reasoning_text.done"] = "response.reasoning_text.done"


@dataclass
class ArgumentsDelta(_InItem):
    delta: str
    type: Literal["response.function_call_arguments.delta"] = (
        "response.function_call_arguments.delta"
    )


@dataclass
class ArgumentsDone(_InItem):
    name: str
    arguments: str
    type: Literal["response.function_call_arguments.done"] = "response.function_call_arguments.done"


Event = (ResponseEvent | ItemEvent | PartEvent) | (
    TextDelta | TextDone | ReasoningDelta | ReasoningDone | ArgumentsDelta | ArgumentsDone
)
