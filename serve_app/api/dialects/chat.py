"""`POST /v1/chat/completions`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.reports import FinishReason
from logprobe_workers.text.replies.delimiters import Call, Region
from logprobe_workers.text.replies.splitting import Delta
from serve_app.api.dialects import openai
from serve_app.api.dialects.fields import messages as chat_fields
from serve_app.api.dialects.fields.generation import GenerationFields, generation_request
from serve_app.api.dialects.fields.tools import GivenToolChoice, to_tool_choice
from serve_app.api.dialects.fields.views import TopLogprobs
from serve_app.api.http.endpoint import EventStream
from serve_app.api.planning.generation import plan
from serve_app.api.planning.requests import GenerationRequest, PromptInput, TextOptions
from serve_app.api.planning.running import Generation, Output
from serve_app.api.planning.service import Service
from serve_app.api.replies.entries import Entry, EntryWriter, PromptLogprobs
from serve_app.api.replies.lazy_json import Json, LazyList
from serve_app.api.replies.segments import Tokens, segments
from serve_app.api.replies.usage import Usage, usage


class ChatBody(GenerationFields, chat_fields.ToolFields):
    messages: chat_fields.Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    add_special_tokens: bool = False
    reasoning_effort: chat_fields.Effort | None = None
    tool_choice: GivenToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.implies_logprobs

    def ignored_inside(self, data: Json) -> Iterator[str]:
        yield from super().ignored_inside(data)
        choice = to_tool_choice(self.tools, self.tool_choice, self.parallel_tool_calls)
        yield from chat_fields.unenforced_in_tools(choice, "tools.function.parameters")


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
    content: LazyList[Entry]
    refusal: None


class _Choice(openai.Sample):
    logprobs: ChatLogprobs | None
    finish_reason: Literal[FinishReason, "tool_calls"] | None


class ChatChoice(_Choice):
    message: ChatMessage


class ChatChunkChoice(_Choice):
    delta: ChatDelta


class ChatCompletion(openai.Envelope):
    object: Literal["chat.completion"]
    choices: LazyList[ChatChoice]
    usage: Usage
    prompt_logprobs: NotRequired[PromptLogprobs | None]
    prompt_token_ids: NotRequired[list[int]]


class ChatChunk(openai.ChunkEnvelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    prompt_token_ids: NotRequired[list[int]]


ChatReply = ChatCompletion | EventStream[ChatChunk | openai.StreamEnd]


async def chat(body: ChatBody, service: Service) -> ChatReply:
    """Continue a conversation."""
    generation = await plan(request := to_request(body), service)
    chat_fields.note_unrendered(request.prompts[0].source, generation.model.tokenizer)
    return await _reply(generation, body, service.settings.strict_openai)


def to_request(body: ChatBody) -> GenerationRequest:
    if body.top_logprobs and not body.wants_logprobs:
        raise invalid("top_logprobs", "needs `logprobs` to be true")
    is_split = bool(body.tools) or body.reasoning_effort not in (None, "none")
    conversation = replace(chat_fields.to_conversation(body, body.messages), is_split=is_split)
    request = generation_request(
        body,
        [PromptInput(conversation, "messages")],
        "messages",
        TextOptions(body.add_special_tokens, body.special_tokens_as_text),
        body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        body.top_logprobs,
    )
    choice = to_tool_choice(body.tools, body.tool_choice, body.parallel_tool_calls)
    return replace(request, tool_choice=choice)


async def _reply(generation: Generation, body: ChatBody, strict: bool) -> ChatReply:
    kind = _ChoiceWriter if generation.splitting is None else _SplitChoiceWriter
    writer = kind(body, openai.entry_writer(body, generation), strict)
    head, prompt_ids = openai.envelope("chatcmpl-", generation.model), generation.prompts[0].ids

    def chunk(choices: list[ChatChunkChoice]) -> ChatChunk:
        return ChatChunk(**head, object="chat.completion.chunk", choices=choices)

    if body.stream:
        role = ChatDelta(role="assistant", content=None)
        opening = [
            chunk([ChatChunkChoice(**_choice(index), delta=role)]) for index in range(body.n)
        ]
        if body.return_token_ids:
            opening[0]["prompt_token_ids"] = prompt_ids.tolist()
        return EventStream(
            openai.stream_chunks(body, generation, chunk, writer.chunk_choices, opening)
        )
    outputs = await generation.collect()
    head["system_fingerprint"] = generation.model.fingerprint  # an update may have come meanwhile
    choices, counted = LazyList(map(writer.choice, outputs)), usage(generation.counts)
    reply = ChatCompletion(**head, object="chat.completion", choices=choices, usage=counted)
    if body.return_token_ids:
        reply["prompt_token_ids"] = prompt_ids.tolist()
    if body.prompt_logprobs is not None and (scores := outputs[0].prompt_scores) is not None:
        top_k, images = body.prompt_logprobs, generation.prompts[0].images
        reply["prompt_logprobs"] = writer.entries.prompt_logprobs(scores, top_k, images)
    elif not strict:
        reply["prompt_logprobs"] = None
    return reply


def _choice(index: int) -> _Choice:
    return {"index": index, "logprobs": None, "finish_reason": None}


@dataclass
class _ChoiceWriter:
    body: ChatBody
    entries: EntryWriter
    strict: bool

    def choice(self, output: Output) -> ChatChoice:
        choice = self._with_tokens(output, Tokens(output.scores, output.placed))
        message = self._message(output)
        if not self.strict and (versions := output.weight_versions) is not None:
            choice["weight_versions"] = versions
        return ChatChoice(**self._with_end(choice, output), message=message)

    def chunk_choices(self, output: Output) -> list[ChatChunkChoice]:
        parts = self._chunk_deltas(output) if output.placed or output.finish_reason else []
        choices = [
            ChatChunkChoice(**self._with_tokens(output, tokens), delta=delta)
            for delta, tokens in parts
        ]
        if output.finish_reason:
            choices.append(
                ChatChunkChoice(**self._with_end(_choice(output.index), output), delta={})
            )
        if choices and not self.strict and (versions := output.weight_versions) is not None:
            choices[0]["weight_versions"] = versions
        return choices

    @property
    def _lists_every_token(self) -> bool:
        return self.body.return_token_ids or self.body.asks_for_views

    def _message(self, output: Output) -> ChatMessage:
        return {"role": "assistant", "content": output.text, "refusal": None}

    def _chunk_deltas(self, output: Output) -> list[tuple[ChatDelta, Tokens]]:
        return [({"content": output.text}, Tokens(output.scores, output.placed))]

    def _with_end(self, choice: _Choice, output: Output) -> _Choice:
        choice["finish_reason"] = output.finish_reason
        if not self.strict:
            choice["stop_reason"] = openai.stop_reason(self.body, output)
        return choice

    def _with_tokens(self, output: Output, tokens: Tokens) -> _Choice:
        choice = _choice(output.index)
        if self.body.return_token_ids:
            choice["token_ids"] = tokens.scores["ids"].tolist()
        if self.body.wants_logprobs:
            tokens = tokens if self._lists_every_token else tokens.shown()
            choice["logprobs"] = {"content": tokens.entries(self.entries), "refusal": None}
        return choice


@dataclass
class _SplitChoiceWriter(_ChoiceWriter):
    """Writes a reply that is split into reasoning, content and calls."""

    _seen: set[tuple[int, Region]] = field(default_factory=set)  # of each sample

    def _message(self, output: Output) -> ChatMessage:
        deltas = [delta for delta, _ in segments(Tokens(output.scores, output.placed))]
        self._seen |= {(output.index, delta.region) for delta in deltas}
        content = output.text if output.text or self._is_empty(output) else None
        thought = "".join(delta.text for delta in deltas if delta.region == "reasoning")
        message = ChatMessage(
            role="assistant", content=content, refusal=None, **self._thought(thought)
        )
        if calls := [_call(delta.call) for delta in deltas if delta.call]:
            message["tool_calls"] = calls
        return message

    def _chunk_deltas(self, output: Output) -> list[tuple[ChatDelta, Tokens]]:
        parts = segments(Tokens(output.scores, output.placed))
        self._seen.update((output.index, delta.region) for delta, _ in parts)
        pairs = [(self._delta(delta), tokens) for delta, tokens in parts]
        if output.finish_reason and self._is_empty(output):
            pairs[-1][0]["content"] = ""
        return [
            pair for pair in pairs if pair[0] or self._lists_every_token or output.finish_reason
        ]

    def _delta(self, delta: Delta) -> ChatDelta:
        if delta.call is not None:
            return {"tool_calls": [ChatCallDelta(index=delta.call_index, **_call(delta.call))]}
        if delta.region == "content":
            return {"content": delta.text}
        return ChatDelta(**self._thought(delta.text))

    def _thought(self, text: str) -> _Thought:
        return {"reasoning": text, "reasoning_content": text} if text and not self.strict else {}

    def _is_empty(self, output: Output) -> bool:
        regions = ("content", "reasoning", "tool_call")
        return self._seen.isdisjoint((output.index, region) for region in regions)

    def _with_end(self, choice: _Choice, output: Output) -> _Choice:
        choice = super()._with_end(choice, output)
        # OpenAI ends the call of a named tool with "stop".
        has_called = (output.index, "tool_call") in self._seen and isinstance(
            self.body.tool_choice, str
        )
        if has_called and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice


def _call(call: Call) -> ChatCall:
    function = ChatFunction(name=call.name, arguments=call.arguments)
    return {"id": openai.new_id("call_"), "type": "function", "function": function}
