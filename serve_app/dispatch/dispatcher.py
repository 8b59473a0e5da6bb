"""Runs a job over the engine's replicas: in parts if it is large, and again if a replica is lost.

Whatever happens on the way, the caller gets each sequence's reports exactly once, or an error.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Job
from logprobe_workers.messages.reports import Report
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.dispatch.partitioning import Part, first_indices, prompts_of, select, split
from serve_app.dispatch.placement import Placer, RoutingHint

Batches = AsyncGenerator[list[Report], None]

# A request that itself kills replicas must not go on to kill them all, again and again.
_MOST_LOSSES = 3
_LONGEST_PAUSE = 1.0


class ReplicaLostError(Exception):
    """A call failed through its replica's fault. One that was `refused` never began there."""

    def __init__(self, refused: bool = False) -> None:
        super().__init__(refused)
        self.refused = refused


class Attempts:
    """Paces one call's retries. Refusals are retried until the request's deadline."""

    def __init__(self, on_retry: Callable[[], None]) -> None:
        self._on_retry = on_retry
        self._losses = 0
        self._pause = 0.05

    async def after(self, error: ReplicaLostError) -> None:
        self._losses += not error.refused
        if self._losses > _MOST_LOSSES:
            raise _lost(f"{self._losses} replicas in turn were lost while they ran this request.")
        self._on_retry()
        await asyncio.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


class Dispatcher:
    def __init__(
        self,
        call: Callable[[Job, RoutingHint | None], Batches],
        most_replicas: int,
        placer: Placer,
        on_retry: Callable[[], None],
    ) -> None:
        self._call = call
        self._most_replicas = most_replicas
        self._placer = placer
        self._on_retry = on_retry

    def run(self, job: Job) -> Batches:
        return self._run_part(job, None) if self._most_replicas == 1 else self._run_parts(job)

    async def _run_parts(self, job: Job) -> Batches:
        size = sum(map(len, prompts_of(job))) // 10
        parts = await off_loop_if_large(size, lambda: split(job, self._most_replicas))
        runs = [self._run_part(job, part) for part in parts]
        async with aclosing(runs[0] if len(runs) == 1 else _interleave(runs)) as batches:
            async for reports in batches:
                yield reports

    async def _run_part(self, job: Job, part: Part | None) -> Batches:
        prompts = prompts_of(job)
        # None stands for the whole job, whose indices need no translation.
        places = None if part is None or len(part.places) == len(prompts) else part.places
        attempts = Attempts(self._on_retry)
        namespace = job.salt if job.adapter is None else job.adapter.digest + job.salt
        finished: set[int] = set()
        begun: set[int] = set()  # only in a stream does a sequence have more than its last report
        failed: set[str] = set()
        while True:
            hint = None if part is None else self._placer.hint(part, prompts, namespace, failed)
            sent, indices = (job, None) if places is None else _subset(job, places)
            try:
                async with aclosing(self._call(sent, hint)) as batches:
                    async for reports in batches:
                        if indices is not None:
                            reports = [replace(r, index=indices[r.index]) for r in reports]
                        # A prompt is repeated with all its samples, the finished ones too.
                        reports = [report for report in reports if report.index not in finished]
                        for report in reports:
                            (finished if report.finish_reason else begun).add(report.index)
                        if reports:
                            yield reports
                return
            except ReplicaLostError as error:
                if begun - finished:
                    raise _lost("The replica was lost in the middle of the stream.") from error
                if hint is not None:
                    failed.add(hint.replica)
                starts = first_indices(job)
                places = [
                    place
                    for place in places or range(len(prompts))
                    if not finished.issuperset(range(starts[place], starts[place + 1]))
                ]
                if not places:
                    return
                await attempts.after(error)
            finally:
                if hint is not None:
                    hint.close()


def _subset(job: Job, places: Sequence[int]) -> tuple[Job, list[int]]:
    """A job of some prompts, and for each of its report indices the whole job's."""
    starts = first_indices(job)
    indices = [index for place in places for index in range(starts[place], starts[place + 1])]
    return select(job, places), indices


async def _interleave(runs: list[Batches]) -> Batches:
    """Yields batches as they come. An error, or closing this generator, cancels every run."""
    arrivals: asyncio.Queue[list[Report] | BaseException | None] = asyncio.Queue()
    room = asyncio.Semaphore(len(runs))  # so that a slow reader holds the engines back

    async def pump(run: Batches) -> None:
        try:
            async with aclosing(run):
                async for reports in run:
                    await room.acquire()
                    arrivals.put_nowait(reports)
        except BaseException as error:  # a cancellation too, or the reader would wait for ever
            arrivals.put_nowait(error)
        else:
            arrivals.put_nowait(None)

    pumps = [asyncio.create_task(pump(run)) for run in runs]
    try:
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, BaseException):
                    raise arrival
                yield arrival
                room.release()
    finally:
        for task in pumps:
            task.cancel()


def _lost(message: str) -> RequestError:
    return RequestError(message, status=503, code="replica_lost")
