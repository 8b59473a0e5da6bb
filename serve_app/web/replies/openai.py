"""Completions, chat and OpenAI's error object."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from serve_app.web.replies.entries import Entry, Fingerprinted, FinishReason, PromptLogprobs, Usage

Done = Literal["[DONE]"]


class OpenaiErrorDetails(TypedDict):
    message: str
    type: Literal[
        "invalid_request_error", "authentication_error", "rate_limit_error", "server_error"
    ]
    param: str | None
    code: str | None


class OpenaiError(TypedDict):
    error: OpenaiErrorDetails


class _Envelope(Fingerprinted):
    id: str
    created: int


class _Sample(TypedDict):
    index: int
    stop_reason: NotRequired[str | int | None]
    token_ids: NotRequired[list[int]]


class CompletionLogprobs(TypedDict):
    """Parallel arrays. `content` comes with any view."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]
    content: NotRequired[list[Entry]]


class CompletionChoice(_Sample):
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    prompt_logprobs: NotRequired[PromptLogprobs | None]
    prompt_token_ids: NotRequired[list[int] | None]


class _Completion(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Completion(_Completion):
    usage: Usage


class CompletionChunk(_Completion):
    usage: NotRequired[Usage | None]


class ChatFunction(TypedDict):
    name: str
    arguments: str


class ChatCall(TypedDict):
    id: str
    type: Literal["function"]
    function: ChatFunction


class ChatCallDelta(ChatCall):
    index: int


class _Thought(TypedDict, total=False):
    reasoning: str
    reasoning_content: str


class ChatMessage(_Thought):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: NotRequired[list[ChatCall]]


class ChatDelta(_Thought, total=False):
    role: Literal["assistant"]
    content: str | None
    tool_calls: list[ChatCallDelta]


class ChatLogprobs(TypedDict):
    content: list[Entry]
    refusal: None


class ChatChoice(_Sample):
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal[FinishReason, "tool_calls"]


class ChatChunkChoice(_Sample):
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: Literal[FinishReason, "tool_calls"] | None


class ChatCompletion(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage
    prompt_logprobs: NotRequired[PromptLogprobs | None]
    prompt_token_ids: NotRequired[list[int]]


class ChatChunk(_Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: NotRequired[Usage | None]
    prompt_token_ids: NotRequired[list[int]]
