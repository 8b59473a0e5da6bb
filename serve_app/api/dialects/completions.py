"""`POST /v1/completions`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from pydantic import Field

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.reports import Scores
from serve_app.api.dialects.replies import envelope, generation_usage, stream_chunks
from serve_app.api.fields.body import check_limit
from serve_app.api.fields.generation import GenerationFields
from serve_app.api.fields.prompts import RawPrompts, prompt_sources, resolve_prompts
from serve_app.api.http.endpoint import Reply
from serve_app.api.planning.generation import Generation, Piece
from serve_app.api.planning.service import Service
from serve_app.api.replies.entries import EntryWriter, Json, json_floats
from serve_app.api.replies.lazy_json import LazyList


class CompletionRequest(GenerationFields):
    prompt: RawPrompts
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)
    best_of: int | None = Field(None, ge=1)
    add_special_tokens: bool = True
    special_tokens_as_text: bool = False

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None or self.asks_for_views or self.names_tokens


async def complete(body: CompletionRequest, service: Service) -> Reply:
    """Score and continue prompts."""
    model = await service.resolve(body.model)
    check_limit(body.logprobs or 0, service.settings.max_top_logprobs, "logprobs")
    samples, echo_scores = _sample_count(body, service), body.echo and body.wants_logprobs
    template = await body.job_template(body.logprobs or 0, samples, echo_scores, model, service)
    prompts = await resolve_prompts(
        prompt_sources(body.prompt, service),
        model,
        service,
        "prompt",
        special_tokens=body.add_special_tokens,
        offsets=body.echo or body.wants_logprobs,
        truncation=body.truncation(model, body.max_tokens),
        as_text=body.special_tokens_as_text,
    )
    repeats_prompt = body.echo or body.return_token_ids
    generation, entries = body.plan(
        template, prompts, body.max_tokens, model, service, "prompt", repeats_prompt
    )
    writer = _ChoiceWriter(body, entries, service.settings.strict_openai)
    head = envelope("cmpl", "text_completion", model)
    if body.stream:
        return stream_chunks(generation, head, writer.chunk_choices, body.stream_options)
    pieces = await generation.collect()
    writer = replace(writer, tempered=await _tempered_apart(generation, body, service))
    if samples > body.n:
        pieces = _best_samples(pieces, samples, body.n)
    choices = LazyList(map(writer.choice, pieces))
    return head | {"choices": choices, "usage": generation_usage(generation)}


async def _tempered_apart(
    generation: Generation, body: CompletionRequest, service: Service
) -> list[Piece]:
    """`prompt_logprobs` may be tempered where the echo is not. Only the head then runs again."""
    job, temperature = generation.job, body.prompt_temperature(service)
    views = job.prompt_views
    if body.prompt_logprobs is None or views is None or views.temperature == temperature:
        return []
    views, nothing = replace(views, temperature=temperature), (0,) * len(job.prompts)
    again = replace(job, prompt_views=views, max_tokens=nothing, samples=1, grammar=None)
    return await Generation(again, generation.prompts, generation.model).collect()


def _sample_count(body: CompletionRequest, service: Service) -> int:
    if body.best_of is None:
        return body.n
    check_limit(body.best_of, service.settings.max_n, "best_of")
    if body.best_of < body.n:
        raise RequestError(f"`best_of` must be at least `n`, which is {body.n}.", "best_of")
    if body.best_of > body.n and body.stream:
        raise RequestError("`best_of` above `n` cannot be streamed.", "best_of")
    return body.best_of


def _best_samples(pieces: list[Piece], samples: int, keep: int) -> list[Piece]:
    def logprob_per_token(piece: Piece) -> float:
        raw = piece.scores.raw_logprobs
        return float(raw.mean(dtype=float)) if len(raw) else 0.0

    best: list[Piece] = []
    for start in range(0, len(pieces), samples):
        best += sorted(pieces[start : start + samples], key=logprob_per_token, reverse=True)[:keep]
    return [replace(piece, index=index) for index, piece in enumerate(best)]


@dataclass(frozen=True)
class _ChoiceWriter:
    body: CompletionRequest
    entries: EntryWriter
    strict: bool
    tempered: Sequence[Piece] = ()  # for each prompt, where `prompt_logprobs` differ from the echo

    def choice(self, piece: Piece) -> Json:
        body = self.body
        echoes = body.echo and piece.is_first
        choice: Json = {
            "index": piece.index,
            "text": piece.prompt.text + piece.text if echoes else piece.text,
            "logprobs": self._logprobs(piece, echoes) if body.wants_logprobs else None,
            "finish_reason": piece.finish_reason,
        }
        if not self.strict:
            choice["stop_reason"] = body.stop_reason(piece.stopped_by)
            choice |= {} if body.stream else {"prompt_logprobs": None}
        scores = (self.tempered[piece.index // body.n] if self.tempered else piece).prompt_scores
        if body.prompt_logprobs is not None and scores is not None:
            choice["prompt_logprobs"] = self.entries.prompt_logprobs(scores, body.prompt_logprobs)
        if body.return_token_ids:
            choice["prompt_token_ids"] = piece.prompt.ids.tolist() if piece.is_first else None
            choice["token_ids"] = piece.scores["ids"].tolist()
        return choice

    def chunk_choices(self, piece: Piece) -> list[Json]:
        """An echoed prompt gets a chunk of its own."""
        if not (self.body.echo and piece.is_first and piece.placed):
            is_news = piece.is_first or piece.placed or piece.finish_reason
            return [self.choice(piece)] if is_news else []
        prompt = replace(
            piece, scores=Scores.empty(), placed=[], finish_reason=None, stopped_by=None
        )
        return [self.choice(prompt), self.choice(replace(piece, is_first=False))]

    def _logprobs(self, piece: Piece, echoes: bool) -> Json:
        prompt, keys = piece.prompt, self.entries.spelling.keys
        tokens: list[str] = []
        logprobs: list[float | None] = []
        offsets: list[int] = []
        alternatives: list[Iterable[object]] = []
        content: list[Iterable[object]] = []

        def extend(scores: Scores, text_offsets: list[int], byte_offsets: list[int]) -> None:
            tokens.extend(map(keys.__getitem__, scores["ids"].tolist()))
            logprobs.extend(json_floats(scores["logprobs"]))
            offsets.extend(text_offsets)
            alternatives.append(self.entries.keyed_alternatives(scores))
            content.append(self.entries.entries(scores, text_offsets, byte_offsets))

        if echoes:
            assert piece.prompt_scores is not None
            assert prompt.text_offsets is not None
            assert prompt.byte_offsets is not None
            first = int(prompt.ids[0])
            tokens, logprobs, offsets = [keys[first]], [None], [0]
            alternatives, content = [[None]], [[self.entries.unscored_entry(first)]]
            places = prompt.text_offsets[1:].tolist(), prompt.byte_offsets[1:].tolist()
            extend(piece.prompt_scores, *places)
        text_start, byte_start = len(prompt.text), prompt.byte_length
        extend(
            piece.scores,
            [text_start + token.text_offset for token in piece.placed],
            [byte_start + token.byte_offset for token in piece.placed],
        )
        arrays = {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": LazyList(chain(*alternatives)),
            "text_offset": offsets,
        }
        return (
            arrays | {"content": LazyList(chain(*content))} if self.body.asks_for_views else arrays
        )
