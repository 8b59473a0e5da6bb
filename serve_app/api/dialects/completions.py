"""`POST /v1/completions`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.reports import FinishReason, Scores
from serve_app.api.dialects import openai
from serve_app.api.dialects.fields.generation import (
    GenerationFields,
    SampleCount,
    generation_request,
)
from serve_app.api.dialects.fields.prompts import Prompts, to_prompts
from serve_app.api.dialects.fields.views import TopLogprobs
from serve_app.api.http.endpoint import EventStream
from serve_app.api.planning.generation import plan, prompt_temperature
from serve_app.api.planning.requests import GenerationRequest, TextOptions
from serve_app.api.planning.running import Generation, Output
from serve_app.api.planning.service import Service
from serve_app.api.replies.alternatives import json_floats
from serve_app.api.replies.entries import Entry, EntryWriter, PromptLogprobs
from serve_app.api.replies.lazy_json import LazyList
from serve_app.api.replies.usage import Usage, usage
from serve_app.settings import Settings


class CompletionBody(GenerationFields):
    prompt: Prompts
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: SampleCount | None = None
    allow_full_window: bool = False
    add_special_tokens: bool = True
    special_tokens_as_text: bool = False

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None or self.implies_logprobs


class CompletionLogprobs(TypedDict):
    """Parallel arrays. `content` comes with any view."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: LazyList[dict[str, float] | None]
    text_offset: list[int]
    content: NotRequired[LazyList[Entry]]


class CompletionChoice(openai.Sample):
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    prompt_logprobs: NotRequired[PromptLogprobs | None]
    prompt_token_ids: NotRequired[list[int] | None]


class Completion(openai.Envelope):
    object: Literal["text_completion"]
    choices: LazyList[CompletionChoice]
    usage: Usage


class CompletionChunk(openai.ChunkEnvelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


CompletionReply = Completion | EventStream[CompletionChunk | openai.StreamEnd]


async def complete(body: CompletionBody, service: Service) -> CompletionReply:
    """Score and continue prompts."""
    generation = await plan(to_request(body), service)
    return await _reply(generation, body, service.settings)


def to_request(body: CompletionBody) -> GenerationRequest:
    samples = body.best_of or body.n
    if samples < body.n:
        raise invalid("best_of", f"must be at least `n`, which is {body.n}")
    if samples > body.n and body.stream:
        raise invalid("best_of", "above `n` cannot be streamed")
    offsets = body.echo or body.wants_logprobs
    request = generation_request(
        body,
        to_prompts(body.prompt, "prompt"),
        "prompt",
        TextOptions(body.add_special_tokens, body.special_tokens_as_text, offsets),
        body.max_tokens,
        body.logprobs or 0,
        echo=body.echo and body.wants_logprobs,
    )
    return replace(
        request,
        samples=samples,
        repeats_prompt=body.echo or body.return_token_ids,
        allows_full_window=body.allow_full_window,
    )


async def _reply(
    generation: Generation, body: CompletionBody, settings: Settings
) -> CompletionReply:
    writer = _ChoiceWriter(body, openai.entry_writer(body, generation), settings.strict_openai)
    head = openai.envelope("cmpl-", generation.model)

    def chunk(choices: list[CompletionChoice]) -> CompletionChunk:
        return CompletionChunk(**head, object="text_completion", choices=choices)

    if body.stream:
        return EventStream(openai.stream_chunks(body, generation, chunk, writer.chunk_choices))
    outputs, job = await generation.collect(), generation.job
    head["system_fingerprint"] = generation.model.fingerprint  # an update may have come meanwhile
    temperature = body.logprobs_temperature or prompt_temperature(job.sampling, settings)
    views = None if body.prompt_logprobs is None else job.prompt_views
    if views is not None and views.temperature != temperature:  # tempered, where the echo is not
        writer = replace(writer, tempered=await generation.rescore(temperature))
    if job.samples > body.n:
        outputs = _best_samples(outputs, job.samples, body.n)
    choices, counted = LazyList(map(writer.choice, outputs)), usage(generation.counts)
    return Completion(**head, object="text_completion", choices=choices, usage=counted)


def _best_samples(outputs: list[Output], samples: int, keep: int) -> list[Output]:
    def logprob_per_token(output: Output) -> float:
        raw = output.scores.raw_logprobs
        return float(raw.mean(dtype=float)) if len(raw) else 0.0

    best: list[Output] = []
    for start in range(0, len(outputs), samples):
        best += sorted(outputs[start : start + samples], key=logprob_per_token, reverse=True)[:keep]
    return [replace(output, index=index) for index, output in enumerate(best)]


@dataclass(frozen=True)
class _ChoiceWriter:
    body: CompletionBody
    entries: EntryWriter
    strict: bool
    tempered: Sequence[Output] = ()  # for each prompt, where `prompt_logprobs` differ from the echo

    def choice(self, output: Output) -> CompletionChoice:
        body = self.body
        echoes = body.echo and output.is_first
        choice = CompletionChoice(
            index=output.index,
            text=output.prompt.text + output.text if echoes else output.text,
            logprobs=self._logprobs(output, echoes) if body.wants_logprobs else None,
            finish_reason=output.finish_reason,
        )
        if not self.strict:
            choice["stop_reason"] = openai.stop_reason(body, output)
            if (versions := output.weight_versions) is not None:
                choice["weight_versions"] = versions
            if not body.stream:
                choice["prompt_logprobs"] = None
        scores = (self.tempered[output.index // body.n] if self.tempered else output).prompt_scores
        if body.prompt_logprobs is not None and scores is not None:
            choice["prompt_logprobs"] = self.entries.prompt_logprobs(scores, body.prompt_logprobs)
        if body.return_token_ids:
            choice["prompt_token_ids"] = output.prompt.ids.tolist() if output.is_first else None
            choice["token_ids"] = output.scores["ids"].tolist()
        return choice

    def chunk_choices(self, output: Output) -> list[CompletionChoice]:
        """The choices of an output's chunks. An echoed prompt gets one of its own."""
        if not (self.body.echo and output.is_first and output.placed):
            is_news = output.is_first or output.placed or output.finish_reason
            return [self.choice(output)] if is_news else []
        prompt = replace(
            output, scores=Scores.empty(), placed=[], finish_reason=None, stopped_by=None
        )
        return [self.choice(prompt), self.choice(replace(output, is_first=False))]

    def _logprobs(self, output: Output, echoes: bool) -> CompletionLogprobs:
        prompt, keys = output.prompt, self.entries.spelling.keys
        tokens: list[str] = []
        logprobs: list[float | None] = []
        offsets: list[int] = []
        alternatives: list[Iterable[bytes | None]] = []
        content: list[Iterable[bytes | Entry]] = []

        def extend(scores: Scores, text_offsets: list[int], byte_offsets: list[int]) -> None:
            tokens.extend(map(keys.__getitem__, scores["ids"].tolist()))
            logprobs.extend(json_floats(scores["logprobs"]))
            offsets.extend(text_offsets)
            alternatives.append(self.entries.keyed_alternatives(scores))
            content.append(self.entries.entries(scores, text_offsets, byte_offsets))

        if echoes:
            assert output.prompt_scores is not None
            assert prompt.text_offsets is not None
            assert prompt.byte_offsets is not None
            first = int(prompt.ids[0])
            tokens, logprobs, offsets = [keys[first]], [None], [0]
            alternatives, content = [[None]], [[self.entries.unscored_entry(first)]]
            places = prompt.text_offsets[1:].tolist(), prompt.byte_offsets[1:].tolist()
            extend(output.prompt_scores, *places)
        text_start, byte_start = len(prompt.text), prompt.byte_length
        extend(
            output.scores,
            [text_start + token.text_offset for token in output.placed],
            [byte_start + token.byte_offset for token in output.placed],
        )
        arrays = CompletionLogprobs(
            tokens=tokens,
            token_logprobs=logprobs,
            top_logprobs=LazyList(chain(*alternatives)),
            text_offset=offsets,
        )
        if self.body.asks_for_views:
            arrays["content"] = LazyList(chain(*content))
        return arrays
