"""The Responses API: a response, its items, and the events that build them."""

from typing import Any, Literal

from typing_extensions import TypedDict

from serve_app.web.replies.entries import Entry, InputOutputUsage


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    logprobs: list[Entry]
    annotations: tuple[()]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class _Item(TypedDict):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[ReasoningText]
    summary: tuple[()]


class CallItem(_Item):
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


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    output: list[Item]
    usage: InputOutputUsage | None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    metadata: dict[str, Any]


class _Event(TypedDict):
    sequence_number: int


class _OfItem(_Event):
    output_index: int


class _InItem(_OfItem):
    item_id: str


class _InPart(_InItem):
    content_index: int


class ResponseEvent(_Event):
    type: Literal[
        "response.created",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: Response


class ItemEvent(_OfItem):
    type: Literal["response.output_item.added", "response.output_item.done"]
    item: Item


class PartEvent(_InPart):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: OutputText | ReasoningText


class TextDelta(_InPart):
    type: Literal["response.output_text.delta"]
    delta: str
    logprobs: list[Entry]


class TextDone(_InPart):
    type: Literal["response.output_text.done"]
    text: str
    logprobs: list[Entry]


class ReasoningDelta(_InPart):
    type: Literal["response.reasoning_text.delta"]
    delta: str


class ReasoningDone(_InPart):
    type: Literal["response.reasoning_text.done"]
    text: str


class ArgumentsDelta(_InItem):
    type: Literal["response.function_call_arguments.delta"]
    delta: str


class ArgumentsDone(_InItem):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


Event = (ResponseEvent | ItemEvent | PartEvent) | (
    TextDelta | TextDone | ReasoningDelta | ReasoningDone | ArgumentsDelta | ArgumentsDone
)
