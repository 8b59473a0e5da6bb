"""Steps the engine: plan a batch, launch it, commit its outcome.

Where the backend overlaps, the next batch is planned and launched before this one's outcome is
fetched. A failed step is undone, and its requests then run one at a time, so that only the request
which fails alone gets an error.
"""

import logging
from collections import deque
from dataclasses import replace

import torch

from logprobe_workers.engine.batch import Batch
from logprobe_workers.engine.runners.runner import Runner
from logprobe_workers.engine.scheduling.delivery import Progress
from logprobe_workers.engine.scheduling.scheduler import Limits, Scheduler
from logprobe_workers.engine.scheduling.tasks import Task
from logprobe_workers.engine.worker import Pending, Worker
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.reports import EngineStats

logger = logging.getLogger(__name__)

_STEPS_BEFORE_GROWING = 64


class EngineBrokenError(Exception):
    """No request is to blame and none can run, as after a CUDA error."""


class EngineCore:
    def __init__(self, runner: Runner, step_tokens: int, max_sequences: int) -> None:
        self._worker = Worker(runner)
        self._runner = runner
        self._scheduler = Scheduler(runner.pools, runner.traits, runner.vocab_size)
        self._seating = self._scheduler.seating
        self._overlaps = runner.backend.overlaps
        self._full_limits = self._limits = Limits(step_tokens, runner.pools.seats(max_sequences))
        self._launched: deque[tuple[Batch, Pending]] = deque()
        self._suspects: list[Task] = []
        self._totals = EngineStats(slots=runner.pools.slots)
        self._repeated_before = runner.repeated_tokens

    @property
    def unheld_tasks(self) -> int:
        return len(self._seating.tasks) - len(self._seating.held)

    @property
    def has_work(self) -> bool:
        return bool(self.unheld_tasks or self._launched)

    def add(self, task: Task) -> None:
        self._seating.add(task)

    def remove(self, task: Task) -> None:
        if task in self._seating.tasks:
            self._seating.remove(task)

    def hold(self, task: Task) -> None:
        """Its sequences pause, as they do when slots run out, until it is released."""
        self._seating.hold(task)

    def release(self, task: Task) -> None:
        self._seating.held.discard(task)

    def stats(self) -> EngineStats:
        tasks, tree = self._seating.tasks, self._scheduler.tree
        repeated = self._runner.repeated_tokens - self._repeated_before
        return replace(
            self._totals,
            computed_tokens=self._totals.computed_tokens + repeated,
            generated_tokens=self._scheduler.delivery.generated_tokens,
            pauses=self._seating.pauses,
            requests=len(tasks),
            backlog_tokens=sum([task.backlog_tokens for task in tasks]),
            free_slots=tree.free,
            cached_slots=len(tree),
            pinned_slots=tree.pinned,
        )

    def step(self, flush: bool = True) -> dict[Task, Progress]:
        """Without `flush`, a stream is told only of its first token and its end."""
        if self._suspects:
            progress = self._step_suspect()
        elif not self._launched:
            self._launch()
            progress = {} if self._overlaps else self._land()
        else:
            if self._launched[0][1].error is None and self._scheduler.can_plan_ahead:
                self._launch()
            progress = self._land()
        if flush:
            self._scheduler.delivery.flush(progress)
        for own in progress.values():
            own.error = own.error and _for_the_client(own.error)
        return progress

    def _launch(self, only: Task | None = None) -> None:
        batch = self._scheduler.plan(self._limits, only)
        self._launched.append((batch, self._worker.launch(batch)))

    def _land(self) -> dict[Task, Progress]:
        batch, pending = self._launched.popleft()
        try:
            outcome = pending.result()
        except Exception as error:
            return self._recover(error)
        self._totals.steps += 1
        self._totals.computed_tokens += 0 if batch.feed is None else len(batch.feed.tokens)
        self._totals.head_rows += len(batch.head_slots)
        if self._totals.steps % _STEPS_BEFORE_GROWING == 0:
            now, full = self._limits, self._full_limits
            self._limits = Limits(
                min(2 * now.tokens, full.tokens), min(2 * now.sequences, full.sequences)
            )
        return self._scheduler.commit(batch, outcome)

    def _step_suspect(self) -> dict[Task, Progress]:
        suspect, steps = self._suspects[0], self._totals.steps
        progress = {}
        if suspect in self._seating.tasks:
            self._launch(suspect)
            progress = self._land()
        if self._totals.steps > steps or suspect not in self._seating.tasks:
            self._suspects.pop(0)
            if self._suspects:  # the next must find the slots and seats free
                self._seating.pause_all()
        return progress

    def _recover(self, error: Exception) -> dict[Task, Progress]:
        self._launched.clear()
        failed = self._scheduler.undo()
        try:
            self._worker.launch(self._scheduler.probe()).result()
        except Exception as broken:
            raise EngineBrokenError("Even a step of one token fails.") from broken
        if is_out_of_memory(error):
            if (smaller := _halved(self._limits, failed.size)) != self._limits:
                self._limits = smaller
                logger.warning("Out of memory in a step; retrying with %s.", smaller)
                return {}
            if failed.is_certain:
                self._limits = self._full_limits
                error = RequestError("This request needs more memory than is free.", status=503)
        if not failed.is_certain:
            self._suspects = failed.tasks
            return {}
        return {task: self._scheduler.delivery.fail(task, error) for task in failed.tasks}


def _halved(limits: Limits, used: Limits) -> Limits:
    """Half of a step's prompt tokens or of its generations, whichever were more. With fewer seats
    a prompt that is too large would only wait, and never be found out."""

    def half(limit: int, amount: int) -> int:
        return max(1, min(limit, amount) // 2) if amount > 1 else limit

    if used.tokens > used.sequences:
        return replace(limits, tokens=half(limits.tokens, used.tokens))
    return replace(limits, sequences=half(limits.sequences, used.sequences))


def _for_the_client(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed in the engine.", exc_info=error)
    return RequestError(f"The engine failed ({type(error).__name__}).", status=500)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )
