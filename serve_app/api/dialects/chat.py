"""`POST /v1/chat/completions`."""

from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field

from serve_app.api.dialects.replies import envelope, generation_usage, stream_chunks
from serve_app.api.fields.body import check_limit
from serve_app.api.fields.generation import GenerationFields
from serve_app.api.fields.messages import Messages, TemplateFields
from serve_app.api.fields.prompts import resolve_prompts
from serve_app.api.http.endpoint import Reply
from serve_app.api.pipeline.entries import EntryWriter, Json
from serve_app.api.pipeline.generation import Piece
from serve_app.api.pipeline.lazy_json import LazyList
from serve_app.api.pipeline.service import ServedModel, Service
from workers.messages.errors import RequestError
from workers.messages.jobs import GenerationJob
from workers.text.requests import Conversation


class ChatRequest(GenerationFields, TemplateFields):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_special_tokens: bool = False

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.asks_for_views or self.names_tokens


async def chat(body: ChatRequest, service: Service) -> Reply:
    """Continue a conversation."""
    model = await service.resolve(body.model)
    check_limit(body.top_logprobs, service.settings.max_top_logprobs, "top_logprobs")
    if body.top_logprobs and not body.wants_logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    newer = body.max_completion_tokens
    max_tokens = body.max_tokens if newer is None else newer
    template = await body.job_template(body.top_logprobs, body.n, False, model, service)
    conversation = body.conversation(body.messages)
    template = _as_a_turn(template, conversation, body, model)
    prompts = await resolve_prompts(
        [conversation],
        model,
        service,
        "messages",
        special_tokens=body.add_special_tokens,
        truncation=body.truncation(model, max_tokens),
        as_text=body.takes_as_text(service),
    )
    generation, entries = body.plan(template, prompts, max_tokens, model, service, "messages")
    writer = _ChoiceWriter(body, entries, service.settings.strict_openai)
    prompt_ids = {"prompt_token_ids": prompts[0].ids.tolist()} if body.return_token_ids else {}
    if body.stream:
        head = envelope("chatcmpl", "chat.completion.chunk", model)
        opening = [
            {"choices": [_chunk_choice(index, {"role": "assistant", "content": None})]}
            for index in range(body.n)
        ]
        opening[0] |= prompt_ids
        return stream_chunks(generation, head, writer.chunk_choices, body.stream_options, opening)

    pieces = await generation.collect()
    reply = envelope("chatcmpl", "chat.completion", model) | prompt_ids
    reply["choices"] = LazyList(map(writer.choice, pieces))
    if not service.settings.strict_openai:
        reply["prompt_logprobs"] = None
    if body.prompt_logprobs is not None and (scores := pieces[0].prompt_scores) is not None:
        reply["prompt_logprobs"] = entries.prompt_logprobs(scores, body.prompt_logprobs)
    return reply | {"usage": generation_usage(generation)}


def _as_a_turn(
    job: GenerationJob, conversation: Conversation, body: ChatRequest, model: ServedModel
) -> GenerationJob:
    """A reply begins and ends where the template has it do."""
    stops, grammar, end = job.stops, job.grammar, model.tokenizer.turn_end_id
    if end is not None and not body.ignore_eos:
        stops = replace(stops, token_ids=stops.token_ids | {end})
    if model.tokenizer.spaces_replies and conversation.awaits_reply:
        stops = replace(stops, drops_first_space=True)
        grammar = grammar and replace(grammar, after_space=True)
    return replace(job, stops=stops, grammar=grammar)


def _chunk_choice(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


@dataclass(frozen=True)
class _ChoiceWriter:
    body: ChatRequest
    entries: EntryWriter
    strict: bool

    def choice(self, piece: Piece) -> Json:
        message = {"role": "assistant", "content": piece.text, "refusal": None}
        return {"index": piece.index, "message": message} | self._tokens(piece) | self._end(piece)

    def chunk_choices(self, piece: Piece) -> list[Json]:
        choices = []
        if piece.placed or piece.finish_reason:
            content = _chunk_choice(piece.index, {"content": piece.text})
            choices.append(content | self._tokens(piece))
        if piece.finish_reason:
            choices.append(_chunk_choice(piece.index, {}) | self._end(piece))
        return choices

    def _end(self, piece: Piece) -> Json:
        end: Json = {"finish_reason": piece.finish_reason}
        return (
            end if self.strict else end | {"stop_reason": self.body.stop_reason(piece.stopped_by)}
        )

    def _tokens(self, piece: Piece) -> Json:
        body, scores, placed = self.body, piece.scores, piece.placed
        fields: Json = {"logprobs": None}
        if body.return_token_ids:
            fields["token_ids"] = scores["ids"].tolist()
        if not body.wants_logprobs:
            return fields
        shown = [token.shown for token in placed]
        if not (body.return_token_ids or body.asks_for_views or all(shown)):
            scores, placed = scores.rows(np.array(shown)), [t for t in placed if t.shown]
        offsets = [token.text_offset for token in placed], [token.byte_offset for token in placed]
        content = LazyList(self.entries.entries(scores, *offsets))
        fields["logprobs"] = {"content": content, "refusal": None}
        return fields
