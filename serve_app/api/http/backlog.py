"""The bounds on unfinished work, beyond which a request gets 429, or waits for room.

Requests are counted before their body is read. Tokens are known only once a job exists, so they
are counted on its way to the engine, where its cost is also measured. Tokens that a request is
known to repeat count already while it is tokenised, so that others are refused before they make
such copies too.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.errors import RequestError, shutting_down
from logprobe_workers.messages.jobs import ChoicesJob, Job
from logprobe_workers.messages.reports import Report
from logprobe_workers.text.requests import EncodeChoicesRequest, EncodeRequest, JoinedQuestion
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.http.metrics import Metrics
from serve_app.api.http.request_log import current_request
from serve_app.api.planning.service import IngressState, ServedModel
from serve_app.api.replies.usage import TokenCounts


class RequestBacklog:
    """A context that holds one of a bounded number of places."""

    def __init__(self, state: IngressState, limit: int, metrics: Metrics, waits: bool) -> None:
        self._state, self._limit, self._waits = state, limit, waits
        self._places = asyncio.Semaphore(limit)
        metrics.backlog_requests.set_function(lambda: state.requests)

    async def __aenter__(self) -> None:
        if self._state.is_draining:
            raise shutting_down()
        if self._places.locked() and not self._waits:
            raise _full(f"{self._limit} requests")
        await self._places.acquire()
        if self._state.is_draining:
            self._places.release()
            raise shutting_down()
        self._state.requests += 1

    async def __aexit__(self, *_: object) -> None:
        self._state.requests -= 1
        self._places.release()


class LimitedClient:
    """A `ModelClient` that holds jobs to the limit on backlog tokens, and records metrics."""

    def __init__(self, model: ServedModel, limit: int, metrics: Metrics, waits: bool) -> None:
        self._workers = model.workers
        self._limit, self._waits = limit, waits
        self._has_room = asyncio.Event()
        self._tokens = 0
        self._asked = metrics.asked.labels(model.name)
        self._cached = metrics.cached.labels(model.name)
        self._first_token = metrics.first_token.labels(model.name)
        metrics.backlog_tokens.labels(model.name).set_function(lambda: self._tokens)

    async def encode(self, request: EncodeRequest) -> list[Prompt]:
        if request.must_fit:
            await self._find_room()
        return await self._workers.encode(request)

    async def encode_choices(self, request: EncodeChoicesRequest) -> list[JoinedQuestion]:
        async with self._holding(request.shared_prompt_tokens):
            return await self._workers.encode_choices(request)

    async def run(self, job: Job) -> AsyncGenerator[list[Report], None]:
        counts = TokenCounts(_given_tokens(job))
        awaits_first_token = not isinstance(job, ChoicesJob) and job.stream
        async with self._holding(counts.prompt), aclosing(self._workers.run(job)) as batches:
            async for reports in batches:
                if awaits_first_token:
                    self._first_token.observe(time.monotonic() - current_request().began)
                    awaits_first_token = False
                counts.computed += sum([report.computed for report in reports])
                yield reports
        self._asked.inc(counts.prompt)
        self._cached.inc(counts.cached)

    async def prepare(self, adapter: Adapter) -> None:
        await self._workers.prepare(adapter)

    async def can_answer(self) -> bool:
        return await self._workers.can_answer()

    @asynccontextmanager
    async def _holding(self, tokens: int) -> AsyncIterator[None]:
        await self._find_room()
        current_request().is_admitted |= tokens > 0
        self._tokens += tokens
        try:
            yield
        finally:
            self._tokens -= tokens
            if self._tokens < self._limit:
                self._has_room.set()

    async def _find_room(self) -> None:
        # The newcomer's own size does not count, or a large job could be refused for ever.
        while self._tokens >= self._limit and not current_request().is_admitted:
            if not self._waits:
                raise _full(f"{self._limit} tokens")
            self._has_room.clear()
            await self._has_room.wait()


def _given_tokens(job: Job) -> int:
    if isinstance(job, ChoicesJob):
        return sum(question.tokens for question in job.questions)
    return sum(map(len, job.prompts))


def _full(limit: str) -> RequestError:
    message = f"The server's backlog is at its limit of {limit}; try again shortly."
    return RequestError(message, status=429, code="backlog_full")
