"""llama.cpp's `POST /completion`."""

import math
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, ClassVar

import numpy as np
import orjson
from pydantic import AliasChoices, Field, PlainValidator

from logprobe_workers.messages.errors import RequestError, too_long
from logprobe_workers.messages.jobs import GenerationJob, Grammar, Sampling, StopRules, Views
from logprobe_workers.messages.reports import Scores
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.fields.body import check_limit
from serve_app.api.fields.prompts import Source, check_ids, parse_ids, resolve_prompts
from serve_app.api.fields.sampling import StopStrings, checked_stop_strings
from serve_app.api.fields.views import ModelFields
from serve_app.api.http.endpoint import EventStream, Reply
from serve_app.api.planning.generation import Generation, Piece, plan_generation
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.entries import Json, json_floats
from serve_app.api.replies.lazy_json import LazyList, score_blocks, score_runs

_RANDOM_SEEDS = (-1, 2**32 - 1)
_LARGEST_BIAS = 1e9  # sums of them stay finite in float32
_TEMPERATURE_LAST = ("penalties", "top_k", "top_p", "min_p", "temperature")
_TEMPERATURE_FIRST = ("penalties", "temperature", "top_k", "top_p", "min_p")
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "unavailable_error",
    503: "unavailable_error",
}


def _parse_biases(value: Any) -> list[tuple[int | str, float]]:
    if isinstance(value, dict):
        value = [
            [int(key) if key.isascii() and key.isdecimal() and len(key) < 12 else key, bias]
            for key, bias in value.items()
        ]
    if not isinstance(value, list):
        raise ValueError("must be an object or a list of pairs")
    biases: list[tuple[int | str, float]] = []
    for pair in value:
        if not isinstance(pair, list) or len(pair) != 2 or type(pair[0]) not in (int, str):
            raise ValueError("each pair must be a token id or text, and its bias")
        token, bias = pair
        if bias is not False and (type(bias) not in (int, float) or abs(bias) > _LARGEST_BIAS):
            raise ValueError(f"each bias must be false or a number within ±{_LARGEST_BIAS:g}")
        biases.append((token, -math.inf if bias is False else bias))
    return biases


class CompletionRequest(ModelFields):
    prompt: Any  # `_prompts` checks it, once its size is known to be in bounds
    n_predict: int = Field(-1, ge=-2, validation_alias=AliasChoices("n_predict", "max_tokens"))
    n_probs: int = Field(0, ge=0)
    post_sampling_probs: bool = False
    return_tokens: bool = False
    cache_prompt: bool = True
    stream: bool = False
    stop: StopStrings = Field(default_factory=list)
    ignore_eos: bool = False
    seed: int = -1
    samplers: list[str] = Field(list(_TEMPERATURE_LAST), max_length=64)
    temperature: float = Field(0.8, le=100)
    top_k: int = 40
    top_p: float = Field(0.95, ge=0, le=1)
    min_p: float = Field(0.05, ge=0, le=1)
    repeat_penalty: float = Field(1, ge=0.01, le=100)
    repeat_last_n: int = Field(-1, ge=-1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: Annotated[
        list[tuple[int | str, float]],
        PlainValidator(_parse_biases, json_schema_input_type=list[list[Any]] | dict[str, Any]),
    ] = Field(default_factory=list)
    json_schema: dict[str, Any] | None = None

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
        **dict.fromkeys(("typical_p", "tfs_z", "n_cmpl", "n", "logprobs_temperature"), (1,)),
        **dict.fromkeys(("top_n_sigma", "t_max_predict_ms", "adaptive_target"), (-1, 0)),
        **dict.fromkeys(("lora", "image_data", "response_fields", "grammar_triggers"), ([],)),
        "min_keep": (0, 1),
        "n_indent": (0,),
        "grammar": ("",),
    }
    # Also the settings of samplers that are off, which clients send with every request.
    without_effect = frozenset(
        {
            *("max_tokens", "id_slot", "n_keep", "n_discard", "n_cache_reuse", "grammar_lazy"),
            *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "dry_base"),
            *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
            "adaptive_decay",
        }
    )

    @property
    def has_many_prompts(self) -> bool:
        """A list that holds a number is one prompt."""
        return isinstance(self.prompt, list) and int not in map(type, self.prompt)


async def complete(body: CompletionRequest, service: Service) -> Reply:
    """Continue prompts, as llama.cpp's server does."""
    model, settings = await service.resolve(body.model), service.settings
    check_limit(body.n_probs, settings.max_top_logprobs, "n_probs")
    stops = checked_stop_strings(body.stop, service)
    grammar = None
    if body.json_schema is not None:
        grammar = Grammar("json", orjson.dumps(body.json_schema).decode(), "json_schema")
        check_limit(
            len(grammar.source.encode()), settings.max_grammar_bytes, "json_schema", "bytes"
        )
    template = GenerationJob(
        prompts=(),
        max_tokens=(),
        views=Views(body.n_probs, post_sampling=body.post_sampling_probs and body.n_probs > 0),
        sampling=_sampling(body, await _biases(body, model, service)),
        stops=StopRules(stops, model.vocabulary.eos_ids),
        grammar=grammar,
        stream=body.stream,
        salt=body.salt if body.cache_prompt else secrets.token_hex(16),
    )
    prompts = await _prompts(body, model, service)
    max_tokens = None if body.n_predict < 0 else body.n_predict
    generation = plan_generation(template, prompts, max_tokens, model, service, "prompt")
    _check_penalty_window(body, generation.job)
    writer = _Writer(body, generation)
    if body.stream:
        return EventStream(writer.events(), ends_with_done=False)
    pieces = await generation.collect()
    return LazyList(map(writer.reply, pieces)) if body.has_many_prompts else writer.reply(pieces[0])


def format_error(error: RequestError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    overflows = error.code == "context_length_exceeded"
    kind = "exceed_context_size_error" if overflows else _ERROR_TYPES.get(error.status, usual)
    return {"error": {"code": error.status, "message": error.message, "type": kind}}


async def _prompts(body: CompletionRequest, model: ServedModel, service: Service) -> list[Prompt]:
    """Each text of a mixed prompt is tokenised alone; only a leading one gets special tokens."""
    raw = body.prompt if isinstance(body.prompt, list) and body.has_many_prompts else [body.prompt]
    check_limit(len(raw), service.settings.max_prompts, "prompt", "prompts")
    if not raw:
        raise RequestError("`prompt` must not be an empty list.", "prompt")
    split, later_parts = [], 0
    for prompt in raw:
        split.append(_parts(prompt, model))
        later_parts += len(split[-1]) - 1
        check_limit(later_parts, service.settings.max_prompts, "prompt", "joins of text and ids")
    heads = await resolve_prompts([parts[0] for parts in split], model, service, "prompt")
    later = [part for parts in split for part in parts[1:]]
    tails = iter(await resolve_prompts(later, model, service, "prompt", special_tokens=False))
    joined = [
        np.concatenate([head.ids, *(next(tails).ids for _ in parts[1:])])
        for head, parts in zip(heads, split, strict=True)
    ]
    return await resolve_prompts(joined, model, service, "prompt")


def _parts(prompt: Any, model: ServedModel) -> list[Source]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list) and len(prompt) > model.window:
        raise too_long(f"at least {len(prompt)}", model.window, "prompt")
    parts: list[Source] = []
    try:
        if not isinstance(prompt, list) or not prompt:
            raise ValueError
        for kind, run in groupby(prompt, type):
            items = list(run)
            parts += filter(None, items) if kind is str else [parse_ids(items)]
    except ValueError:
        raise RequestError(
            "`prompt`: each prompt must be text, or a list of token ids and texts.", "prompt"
        ) from None
    return parts or [""]


async def _biases(
    body: CompletionRequest, model: ServedModel, service: Service
) -> dict[int, float]:
    """A text's bias goes to each of its tokens. Here `ignore_eos` bans the end-of-text tokens."""
    check_limit(len(body.logit_bias), len(model.vocabulary), "logit_bias", "entries")
    pairs = [(token, bias) for token, bias in body.logit_bias if isinstance(token, int)]
    texts = [(text, bias) for text, bias in body.logit_bias if isinstance(text, str) and text]
    check_limit(len(texts), service.settings.max_prompts, "logit_bias", "texts")
    encoded = await resolve_prompts(
        [text for text, _ in texts], model, service, "logit_bias", special_tokens=False
    )
    for prompt, (_, bias) in zip(encoded, texts, strict=True):
        pairs += [(token, bias) for token in prompt.ids.tolist()]
        check_limit(len(pairs), len(model.vocabulary), "logit_bias", "tokens")
    biases = dict.fromkeys(model.vocabulary.eos_ids, -math.inf) if body.ignore_eos else {}
    for token, bias in pairs:
        biases[token] = biases.get(token, 0.0) + bias
    check_ids(list(biases), model, "logit_bias")
    return biases


def _sampling(body: CompletionRequest, biases: dict[int, float]) -> Sampling:
    """A sampler that `samplers` leaves out is off. Those that we lack are off by their values."""
    used = [name for name in body.samplers if name in _TEMPERATURE_LAST]
    last, first = (
        used == [name for name in order if name in used]
        for order in (_TEMPERATURE_LAST, _TEMPERATURE_FIRST)
    )
    if not (last or first):
        raise RequestError(
            f"`samplers` must keep the order {_TEMPERATURE_LAST} or {_TEMPERATURE_FIRST}.",
            "samplers",
        )
    penalised = "penalties" in used and body.repeat_last_n != 0
    return Sampling(
        temperature=max(body.temperature, 0) if "temperature" in used else 1,
        top_k=max(body.top_k, 0) if "top_k" in used else 0,
        top_p=body.top_p if "top_p" in used else 1,
        min_p=body.min_p if "min_p" in used else 0,
        temperature_last=last,
        presence_penalty=body.presence_penalty if penalised else 0,
        frequency_penalty=body.frequency_penalty if penalised else 0,
        repetition_penalty=body.repeat_penalty if penalised else 1,
        logit_bias=tuple(biases.items()),
        seed=None if body.seed in _RANDOM_SEEDS else body.seed,
    )


def _check_penalty_window(body: CompletionRequest, job: GenerationJob) -> None:
    sampling = job.sampling
    penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    longest = max(len(ids) + more for ids, more in zip(job.prompts, job.max_tokens, strict=True))
    if penalties != (1, 0, 0) and 0 < body.repeat_last_n < longest - 1:
        raise RequestError(
            "`repeat_last_n` is not supported where it would hide tokens from a penalty; send -1.",
            "repeat_last_n",
        )


class _Writer:
    def __init__(self, body: CompletionRequest, generation: Generation) -> None:
        self.body = body
        self.generation = generation
        self._began = time.perf_counter()
        self._first_token: float | None = None  # only a stream shows when it came

    async def events(self) -> AsyncGenerator[Iterable[Json], None]:
        last: dict[int, Piece] = {}
        counts = [0] * len(self.generation.prompts)
        async with aclosing(self.generation.stream()) as stream:
            async for pieces in stream:
                self._first_token = self._first_token or time.perf_counter()
                for piece in pieces:
                    last[piece.index] = piece
                    counts[piece.index] += len(piece.placed)
                yield (event for piece in pieces for event in self._token_events(piece))
        yield [self._summary(last[index], count) for index, count in enumerate(counts)]

    def _token_events(self, piece: Piece) -> Iterator[Json]:
        for rows, scores in score_blocks(piece.scores):
            entries, placed = self._entries(scores), piece.placed[rows]
            for row, token in enumerate(scores["ids"].tolist()):
                event = {"index": piece.index, "content": placed[row].text, "tokens": [token]}
                if entries:
                    event["completion_probabilities"] = [entries[row]]
                yield event | {"stop": False}

    def reply(self, piece: Piece) -> Json:
        reply = self._summary(piece, len(piece.placed)) | {"content": piece.text}
        if self.body.return_tokens:
            reply["tokens"] = piece.scores["ids"].tolist()
        if self.body.n_probs:
            reply["completion_probabilities"] = LazyList(score_runs(piece.scores, self._entries))
        return reply

    def _summary(self, last: Piece, tokens: int) -> Json:
        word = last.stopped_by if isinstance(last.stopped_by, str) else ""
        ending = "eos" if last.finish_reason == "stop" else "limit"
        return {
            "index": last.index,
            "content": "",
            "tokens": [],
            "stop": True,
            "model": self.generation.model.name,
            "stop_type": "word" if word else ending,
            "stopping_word": word,
            "tokens_predicted": tokens,
            "tokens_evaluated": len(last.prompt.ids),
            "truncated": False,
            "timings": self._timings,
        }

    @cached_property
    def _timings(self) -> Json:
        """Of the whole request, whose prompts are computed together."""
        generation, cached = self.generation, self.generation.cached_tokens
        ended = time.perf_counter()
        turn = self._first_token or (self._began if generation.completion_tokens else ended)
        timings: Json = {"cache_n": cached}
        for phase, count, seconds in (
            ("prompt", generation.prompt_tokens - cached, turn - self._began),
            ("predicted", generation.completion_tokens, ended - turn),
        ):
            timings |= {
                f"{phase}_n": count,
                f"{phase}_ms": 1000 * seconds,
                f"{phase}_per_token_ms": 1000 * seconds / count if count else 0.0,
                f"{phase}_per_second": count / seconds if seconds else 0.0,
            }
        return timings

    def _entries(self, scores: Scores) -> list[Json]:
        if not self.body.n_probs:
            return []
        spelling, drawn = self.generation.model.spelling, self.body.post_sampling_probs
        key = "prob" if drawn else "logprob"

        def entry(token: int, value: float) -> Json:
            name, data = spelling.names[token], spelling.bytes[token]
            return {"id": token, "token": name, "bytes": data, key: value}

        kind = "drawn" if drawn else "top"
        own = map(entry, scores["ids"].tolist(), json_floats(scores[f"{key}s"]))
        others = scores[f"{kind}_ids"].tolist(), json_floats(scores[f"{kind}_{key}s"])
        return [
            first
            | {
                f"top_{key}s": [
                    entry(token, value)
                    for token, value in zip(ids, values, strict=True)
                    if value > 0 or not drawn
                ]
            }
            for first, ids, values in zip(own, *others, strict=True)
        ]
