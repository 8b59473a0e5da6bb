"""The bounds on unfinished work, beyond which a request gets 429.

Requests are counted before their body is read. Tokens are known only once a job exists, so they
are counted on its way to the engine, where its cost is also measured. Tokens that a request is
known to repeat count already while it is tokenised, so that others are refused before they make
such copies too.
"""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from serve_app.api.http.metrics import Metrics
from serve_app.api.http.request_log import current_request
from serve_app.api.pipeline.service import Admission, ServedModel
from workers.messages.errors import RequestError, shutting_down
from workers.messages.jobs import ChoicesJob, Job
from workers.messages.reports import Report
from workers.text.decoding import Prompt
from workers.text.requests import EncodeRequest, JoinedQuestion, JoinRequest


class RequestBacklog:
    """A context that holds one of a bounded number of places."""

    def __init__(self, admission: Admission, limit: int, metrics: Metrics) -> None:
        self._admission = admission
        self._limit = limit
        metrics.backlog_requests.set_function(lambda: admission.requests)

    def __enter__(self) -> None:
        if self._admission.is_draining:
            raise shutting_down()
        if self._admission.requests >= self._limit:
            raise _full(f"{self._limit} requests")
        self._admission.requests += 1

    def __exit__(self, *_: object) -> None:
        self._admission.requests -= 1


class MeteredWorkers:
    """A model's workers, behind its bound on tokens."""

    def __init__(self, model: ServedModel, limit: int, metrics: Metrics) -> None:
        self._workers = model.workers
        self._limit = limit
        self._tokens = 0
        self._asked = metrics.asked.labels(model.name)
        self._cached = metrics.cached.labels(model.name)
        self._first_token = metrics.first_token.labels(model.name)
        metrics.backlog_tokens.labels(model.name).set_function(lambda: self._tokens)

    async def encode(self, request: EncodeRequest) -> list[Prompt]:
        if request.model_input:
            self._check_room()
        return await self._workers.encode(request)

    async def join(self, request: JoinRequest) -> list[JoinedQuestion]:
        with self._holding(request.repeated_tokens):
            return await self._workers.join(request)

    async def run(self, job: Job) -> AsyncGenerator[list[Report], None]:
        tokens, computed = _given_tokens(job), 0
        awaits_first_token = not isinstance(job, ChoicesJob) and job.stream
        with self._holding(tokens):
            async with aclosing(self._workers.run(job)) as batches:
                async for reports in batches:
                    if awaits_first_token:
                        self._first_token.observe(time.monotonic() - current_request().began)
                        awaits_first_token = False
                    computed += sum([report.computed for report in reports])
                    yield reports
        self._asked.inc(tokens)
        self._cached.inc(max(0, tokens - computed))

    async def can_answer(self) -> bool:
        return await self._workers.can_answer()

    @contextmanager
    def _holding(self, tokens: int) -> Iterator[None]:
        self._check_room()
        current_request().is_admitted |= tokens > 0
        self._tokens += tokens
        try:
            yield
        finally:
            self._tokens -= tokens

    def _check_room(self) -> None:
        # The newcomer's own size does not count, or a large job could be refused for ever.
        if self._tokens >= self._limit and not current_request().is_admitted:
            raise _full(f"{self._limit} tokens")


def _given_tokens(job: Job) -> int:
    if isinstance(job, ChoicesJob):
        return sum(len(q.context) + sum(map(len, q.choices)) for q in job.questions)
    return sum(map(len, job.prompts))


def _full(limit: str) -> RequestError:
    message = f"The server's backlog is at its limit of {limit}; try again shortly."
    return RequestError(message, status=429, code="backlog_full")
