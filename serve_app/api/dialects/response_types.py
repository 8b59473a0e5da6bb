"""The Responses API: a response, its items, and the events that build them."""

from typing import Any, Literal

from typing_extensions import TypedDict

from serve_app.api.replies.entries import Entry
from serve_app.api.replies.lazy_json import LazyList
from serve_app.api.replies.usage import InputOutputUsage

ItemStatus = Literal["in_progress", "completed", "incomplete"]
ResponseEventType = Literal[
    "response.created",
    "response.in_progress",
    "response.completed",
    "response.incomplete",
    "response.failed",
]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    logprobs: LazyList[Entry]
    annotations: tuple[()]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


Part = OutputText | ReasoningText


class ItemHead(TypedDict):
    id: str
    status: ItemStatus


class MessageItem(ItemHead):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[Part]


class ReasoningItem(ItemHead):
    type: Literal["reasoning"]
    content: list[Part]
    summary: tuple[()]


class CallItem(ItemHead):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


Item = MessageItem | ReasoningItem | CallItem


class ResponseFailure(TypedDict):
    code: Literal["server_error", "invalid_prompt"]
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class Echoed(TypedDict):
    """What a response repeats of its request."""

    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    metadata: dict[str, Any]


class Response(Echoed):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal[ItemStatus, "failed"]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    output: list[Item]
    usage: InputOutputUsage | None


class OfItem(TypedDict):
    sequence_number: int
    output_index: int


class InItem(OfItem):
    item_id: str


class InPart(InItem):
    content_index: int


class ResponseEvent(TypedDict):
    type: ResponseEventType
    sequence_number: int
    response: Response


class ItemEvent(OfItem):
    type: Literal["response.output_item.added", "response.output_item.done"]
    item: Item


class PartEvent(InPart):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: Part


class TextDelta(InPart):
    type: Literal["response.output_text.delta"]
    delta: str
    logprobs: LazyList[Entry]


class TextDone(InPart):
    type: Literal["response.output_text.done"]
    text: str
    logprobs: LazyList[Entry]


class ReasoningDelta(InPart):
    type: Literal["response.reasoning_text.delta"]
    delta: str


class ReasoningDone(InPart):
    type: Literal["response.reasoning_text.done"]
    text: str


class ArgumentsDelta(InItem):
    type: Literal["response.function_call_arguments.delta"]
    delta: str


class ArgumentsDone(InItem):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


Event = (ResponseEvent | ItemEvent | PartEvent) | (
    TextDelta | TextDone | ReasoningDelta | ReasoningDone | ArgumentsDelta | ArgumentsDone
)
