"""Steps the engine: plan a batch, launch it, commit its outcome.

Where the backend overlaps, the next batch is planned and launched before this one's outcome is
fetched. A failed step is undone, and its requests then run one at a time, so that only the request
which fails alone gets an error.

Before a step is planned, the vision tower may spend half of its budget on the images that sequences
wait for.
"""

import logging
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from logprobe_workers.engine.batch import Batch
from logprobe_workers.engine.runners.runner import Runner
from logprobe_workers.engine.scheduling.commit import Progress
from logprobe_workers.engine.scheduling.scheduler import Limits, Scheduler
from logprobe_workers.engine.scheduling.tasks import Task
from logprobe_workers.engine.vision.encoder import ImageEncoder
from logprobe_workers.engine.worker import Pending, Worker
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.reports import EngineStats
from logprobe_workers.messages.weights import WeightVersion, weights_changed

if TYPE_CHECKING:  # the device benchmark runs without greenlet
    from logprobe_workers.engine.vision.tower import Tower

logger = logging.getLogger(__name__)

_STEPS_BEFORE_GROWING = 64


class EngineBrokenError(Exception):
    """No request is to blame and none can run, as after a CUDA error."""


class EngineCore:
    def __init__(
        self, runner: Runner, step_tokens: int, max_sequences: int, tower: "Tower | None" = None
    ) -> None:
        self._worker = Worker(runner)
        self.runner, self.tower = runner, tower
        rules = None if tower is None else tower.rules
        self._scheduler = Scheduler(runner.pools, runner.traits, runner.vocab_size, rules)
        self._encoder = None if tower is None else ImageEncoder(tower, self._scheduler.features)
        self._admission = self._scheduler.admission
        self._overlaps = runner.backend.overlaps
        self._full_limits = self._limits = Limits(
            step_tokens, runner.pools.max_running(max_sequences)
        )
        self._launched: deque[tuple[Batch, Pending]] = deque()
        self._retry_alone: list[Task] = []  # those of a failed step, each to be run alone
        self._totals = EngineStats(slots=runner.pools.slots)
        self._recomputed_before = runner.recomputed_tokens

    @property
    def schedulable_tasks(self) -> int:
        return len(self._admission.tasks) - len(self._admission.backpressured)

    @property
    def has_work(self) -> bool:
        return bool(self.schedulable_tasks or self._launched)

    def add(self, task: Task) -> None:
        self._admission.add(task)

    def remove(self, task: Task) -> None:
        if task in self._admission.tasks:
            self._admission.remove(task)
        if self._encoder is not None:
            self._encoder.drop_unwanted()

    def apply_backpressure(self, task: Task) -> None:
        """Stop running a task whose reader has fallen behind. Its slots become evictable."""
        self._admission.apply_backpressure(task)

    def release_backpressure(self, task: Task) -> None:
        self._admission.backpressured.discard(task)

    def flush_cache(self) -> None:
        """Forget all that is cached. It must follow `settle`."""
        self._scheduler.flush_cache()

    def switch_to(self, version: WeightVersion) -> dict[Task, Progress]:
        """Go on with weights that were written after `settle`. A generation computes its context
        anew. A task that only scores ends with an error, so that it is sent again whole."""
        self.flush_cache()
        failures = {}
        for task in list(self._admission.tasks):
            if task.generates:
                task.switch_to(version)
            else:
                failures[task] = self._scheduler.committer.fail(task, weights_changed())
        return failures

    def abort_generations(self) -> None:
        self._scheduler.abort_generations()

    def settle(self) -> dict[Task, Progress]:
        """Commit a step that was launched ahead, and tell the streams of all their tokens."""
        return self._finished(self._commit() if self._launched else {}, flush=True)

    def stats(self) -> EngineStats:
        tasks, tree = self._admission.tasks, self._scheduler.tree
        repeated = self.runner.recomputed_tokens - self._recomputed_before
        return replace(
            self._totals,
            computed_tokens=self._totals.computed_tokens + repeated,
            generated_tokens=self._scheduler.committer.generated_tokens,
            encoded_images=0 if self._encoder is None else self._encoder.encoded_images,
            pauses=self._admission.preemptions,
            requests=len(tasks),
            backlog_tokens=sum([task.backlog_tokens for task in tasks]),
            free_slots=tree.free,
            cached_slots=len(tree),
            pinned_slots=tree.pinned,
        )

    def step(self, flush: bool = True) -> dict[Task, Progress]:
        """Run one step. Without `flush`, a stream is told only of its first token and its end."""
        if self._retry_alone:
            progress = self._step_suspect()
        elif not self._launched:
            progress = self._launch()
            progress |= {} if self._overlaps else self._commit()
        else:
            is_ahead = self._launched[0][1].error is None and self._scheduler.can_plan_ahead
            progress = self._launch() if is_ahead else {}
            progress |= self._commit()
        return self._finished(progress, flush)

    def _finished(self, progress: dict[Task, Progress], flush: bool) -> dict[Task, Progress]:
        if flush:
            self._scheduler.committer.flush(progress)
        for update in progress.values():
            update.error = update.error and _for_the_client(update.error)
        return progress

    def _launch(self, only: Task | None = None) -> dict[Task, Progress]:
        """Returns the ends of the tasks on whose images the tower has failed."""
        limits, failures = self._limits, {}
        if self._encoder is not None:
            encoding = self._encoder.advance(half := limits.tokens // 2)
            limits = replace(limits, tokens=limits.tokens - min(int(encoding.tokens), half))
            for image, error in encoding.failures.items():
                reason = _too_little_memory() if is_out_of_memory(error) else error
                for task in self._scheduler.tasks_wanting(image):
                    failures[task] = self._scheduler.committer.fail(task, reason)
        batch = self._scheduler.plan(limits, only)
        self._launched.append((batch, self._worker.launch(batch)))
        return failures

    def _commit(self) -> dict[Task, Progress]:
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
        suspect, steps = self._retry_alone[0], self._totals.steps
        progress = {}
        if suspect in self._admission.tasks:
            progress = self._launch(suspect)
            progress |= self._commit()
        if self._totals.steps > steps or suspect not in self._admission.tasks:
            self._retry_alone.pop(0)
            if self._retry_alone:  # the next must find the slots and rows free
                self._admission.preempt_all()
        return progress

    def _recover(self, error: Exception) -> dict[Task, Progress]:
        self._launched.clear()
        failed = self._scheduler.undo()
        try:
            self._worker.launch(self._scheduler.dummy_step()).result()
        except Exception as broken:
            raise EngineBrokenError("Even a step of one token fails.") from broken
        if is_out_of_memory(error):
            if (smaller := _halved(self._limits, failed.used)) != self._limits:
                self._limits = smaller
                logger.warning("Out of memory in a step; retrying with %s.", smaller)
                return {}
            if failed.has_one_culprit:
                self._limits = self._full_limits
                error = _too_little_memory()
        if not failed.has_one_culprit:
            self._retry_alone = failed.tasks
            return {}
        return {task: self._scheduler.committer.fail(task, error) for task in failed.tasks}


def _halved(limits: Limits, used: Limits) -> Limits:
    """Halve the limit on prefill tokens or on sequences, whichever the step used more. Always
    halving the sequences would leave a prompt that is too large waiting, never to be found out."""

    def half(limit: int, amount: int) -> int:
        return max(1, min(limit, amount) // 2) if amount > 1 else limit

    if used.tokens > used.sequences:
        return replace(limits, tokens=half(limits.tokens, used.tokens))
    return replace(limits, sequences=half(limits.sequences, used.sequences))


def _too_little_memory() -> RequestError:
    return RequestError("This request needs more memory than is free.", status=503)


def _for_the_client(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed in the engine.", exc_info=error)
    return RequestError(f"The engine failed ({type(error).__name__}).", status=500)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or "allocate memory" in str(error)
