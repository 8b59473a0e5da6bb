"""Writes the replies, events and errors of llama.cpp's `POST /completion`."""

import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from functools import cached_property
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.reports import Scores
from serve_app.api.planning.running import Generation, Output
from serve_app.api.replies.alternatives import json_floats
from serve_app.api.replies.entries import DrawableToken, drawable_tokens
from serve_app.api.replies.lazy_json import LazyList, lazy_rows, score_blocks
from serve_app.api.replies.spelling import NumberedToken

ErrorType = Literal[
    "invalid_request_error",
    "exceed_context_size_error",
    "authentication_error",
    "not_found_error",
    "unavailable_error",
    "server_error",
]
_ERROR_TYPES: dict[int | str | None, ErrorType] = {
    "context_length_exceeded": "exceed_context_size_error",
    401: "authentication_error",
    404: "not_found_error",
    429: "unavailable_error",
    500: "server_error",
    503: "unavailable_error",
}


class LlamaErrorDetails(TypedDict):
    code: int
    message: str
    type: ErrorType


class LlamaError(TypedDict):
    error: LlamaErrorDetails


class LlamaToken(NumberedToken):
    logprob: float


class LlamaEntry(LlamaToken):
    top_logprobs: list[LlamaToken]


class LlamaDrawnEntry(DrawableToken):
    top_probs: list[DrawableToken]


class LlamaTimings(TypedDict):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class _Text(TypedDict):
    index: int
    content: str
    tokens: list[int]
    completion_probabilities: NotRequired[LazyList[LlamaEntry | LlamaDrawnEntry]]


class LlamaTokenEvent(_Text):
    stop: Literal[False]


class LlamaCompletion(_Text):
    stop: Literal[True]
    model: str
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    tokens_predicted: int
    tokens_evaluated: int
    truncated: bool
    timings: LlamaTimings


LlamaEvent = LlamaTokenEvent | LlamaCompletion | LlamaError


def format_error(error: RequestError) -> LlamaError:
    kind = _ERROR_TYPES.get(error.code) or _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"code": error.status, "message": error.message, "type": kind}}


class LlamaWriter:
    def __init__(self, generation: Generation, returns_tokens: bool) -> None:
        self._generation, self._returns_tokens = generation, returns_tokens
        self._views = generation.job.views
        self._began = time.perf_counter()
        self._first_token: float | None = None  # only a stream shows when it came

    async def events(self) -> AsyncGenerator[Iterable[LlamaEvent], None]:
        last: dict[int, Output] = {}
        counts = [0] * len(self._generation.prompts)
        async with aclosing(self._generation.stream()) as stream:
            async for outputs in stream:
                self._first_token = self._first_token or time.perf_counter()
                for output in outputs:
                    last[output.index] = output
                    counts[output.index] += len(output.placed)
                yield (event for output in outputs for event in self._token_events(output))
        yield [self._summary(last[index], count) for index, count in enumerate(counts)]

    def reply(self, output: Output) -> LlamaCompletion:
        reply = self._summary(output, len(output.placed), output.text)
        if self._returns_tokens:
            reply["tokens"] = output.scores["ids"].tolist()
        if self._views.top_k:
            reply["completion_probabilities"] = lazy_rows(output.scores, self._entries)
        return reply

    def _token_events(self, output: Output) -> Iterator[LlamaTokenEvent]:
        for rows, scores in score_blocks(output.scores):
            entries, placed = (
                self._entries(scores) if self._views.top_k else [],
                output.placed[rows],
            )
            for row, token in enumerate(scores["ids"].tolist()):
                text = placed[row].text
                event = LlamaTokenEvent(
                    index=output.index, content=text, tokens=[token], stop=False
                )
                if entries:
                    event["completion_probabilities"] = LazyList([entries[row]])
                yield event

    def _summary(self, last: Output, tokens: int, text: str = "") -> LlamaCompletion:
        word = last.stopped_by if isinstance(last.stopped_by, str) else ""
        return LlamaCompletion(
            index=last.index,
            content=text,
            tokens=[],
            stop=True,
            model=self._generation.model.name,
            stop_type="word" if word else "eos" if last.finish_reason == "stop" else "limit",
            stopping_word=word,
            tokens_predicted=tokens,
            tokens_evaluated=len(last.prompt.ids),
            truncated=False,
            timings=self._timings,
        )

    @cached_property
    def _timings(self) -> LlamaTimings:
        """The times of the whole request, whose prompts are computed together."""
        counts, ended = self._generation.counts, time.perf_counter()
        turn = self._first_token or (self._began if counts.completion else ended)
        computed, prefill, decode = counts.prompt - counts.cached, turn - self._began, ended - turn
        return LlamaTimings(
            cache_n=counts.cached,
            prompt_n=computed,
            prompt_ms=1000 * prefill,
            prompt_per_token_ms=_ratio(1000 * prefill, computed),
            prompt_per_second=_ratio(computed, prefill),
            predicted_n=counts.completion,
            predicted_ms=1000 * decode,
            predicted_per_token_ms=_ratio(1000 * decode, counts.completion),
            predicted_per_second=_ratio(counts.completion, decode),
        )

    def _entries(self, scores: Scores) -> list[LlamaEntry | LlamaDrawnEntry]:
        spelling, ids = self._generation.model.spelling, scores["ids"].tolist()
        if self._views.post_sampling:
            rows = zip(
                ids, scores["probs"].tolist(), drawable_tokens(scores, spelling), strict=True
            )
            return [
                LlamaDrawnEntry(**spelling.numbered(token), prob=prob, top_probs=best)
                for token, prob, best in rows
            ]

        def tokens(ids: list[int], logprobs: list[float]) -> list[LlamaToken]:
            pairs = zip(ids, logprobs, strict=True)
            return [{**spelling.numbered(token), "logprob": value} for token, value in pairs]

        tops = map(tokens, scores["top_ids"].tolist(), json_floats(scores["top_logprobs"]))
        drawn = tokens(ids, json_floats(scores["logprobs"]))
        return [LlamaEntry(**t, top_logprobs=top) for t, top in zip(drawn, tops, strict=True)]


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0
