"""One engine step: schedule, run the backbone and the head, hand out the results.

A failed step is undone, and its requests then run one at a time, so that only the request which
fails alone gets an error.
"""

import logging
from dataclasses import dataclass, field, replace

import torch

from workers.engine.head.head import Head, HeadResults
from workers.engine.head.sampler import no_token_allowed
from workers.engine.runners.runner import Runner
from workers.engine.scheduling.scheduler import Scheduler
from workers.engine.scheduling.score_cache import ScoreCache
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.step import Reading, Step
from workers.engine.scheduling.tasks import Task
from workers.engine.scheduling.tree import PrefixTree
from workers.messages.errors import RequestError
from workers.messages.reports import EngineStats, Report, Scores

logger = logging.getLogger(__name__)

_STEPS_BEFORE_GROWING = 64


@dataclass
class Progress:
    """What one step did for one task."""

    reports: list[Report] = field(default_factory=list)
    error: RequestError | None = None
    done: bool = False


class EngineCore:
    def __init__(self, runner: Runner, step_tokens: int, max_sequences: int) -> None:
        self._runner = runner
        self._tree = PrefixTree(runner.capacity)
        self._cache = ScoreCache(runner.capacity)
        self._head = Head(runner, self._cache)
        self._scheduler = Scheduler(
            self._tree,
            self._cache,
            max_sequences=max_sequences,
            whole_prompts=runner.whole_prompts,
            shares_prefixes=runner.shares_prefixes,
        )
        self._full_budget = self._budget = step_tokens
        self._suspects: list[Task] = []
        self._totals = EngineStats(slots=runner.capacity)

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.tasks)

    def add(self, task: Task) -> None:
        self._scheduler.tasks.append(task)

    def remove(self, task: Task) -> None:
        if task in self._scheduler.tasks:
            self._scheduler.remove(task)
        if task in self._suspects:
            self._suspects.remove(task)

    def stats(self) -> EngineStats:
        tasks = self._scheduler.tasks
        return replace(
            self._totals,
            pauses=self._scheduler.pauses,
            requests=len(tasks),
            backlog_tokens=int(sum(task.backlog_tokens for task in tasks)),
            free_slots=self._tree.free,
            cached_slots=len(self._tree),
            pinned_slots=self._tree.pinned,
        )

    @torch.inference_mode()
    def step(self) -> dict[Task, Progress]:
        alone = self._suspects[0] if self._suspects else None
        step = self._scheduler.plan(self._budget, alone)
        try:
            finite = self._runner.forward(step.segments) if step.segments else None
            results = self._head.run(step.readings, step.draws, finite, max(self._budget, 16))
        except Exception as error:
            return self._recover(step, error)
        self._totals.steps += 1
        self._totals.computed_tokens += len(step.inserted)
        self._totals.head_rows += results.rows
        if self._totals.steps % _STEPS_BEFORE_GROWING == 0:
            self._budget = min(2 * self._budget, self._full_budget)
        progress = self._distribute(step, results)
        if alone in self._suspects:
            # The next suspect must find the slots and seats free.
            self._suspects.pop(0)
            if self._suspects:
                self._scheduler.pause_all()
        return progress

    def _recover(self, step: Step, error: Exception) -> dict[Task, Progress]:
        self._scheduler.undo()
        tasks = list(dict.fromkeys(step.advanced.values()))
        out_of_memory = _is_out_of_memory(error)
        if out_of_memory and self._budget > 1:
            self._budget //= 2
            logger.warning("Out of memory in a step; retrying with %d tokens.", self._budget)
            return {}
        if len(tasks) > 1:
            self._suspects = tasks
            return {}
        if out_of_memory:
            self._budget = self._full_budget
            error = RequestError("This request needs more memory than is free.", status=503)
        return {task: self._fail(task, error) for task in tasks}

    def _fail(self, task: Task, error: Exception) -> Progress:
        if not isinstance(error, RequestError):
            logger.error("A request failed in the engine.", exc_info=error)
            error = RequestError(f"The engine failed ({type(error).__name__}).", status=500)
        self.remove(task)
        return Progress(error=error, done=True)

    def _distribute(self, step: Step, results: HeadResults) -> dict[Task, Progress]:
        for sequence, count in step.computed:
            sequence.computed += count
        for reading, fresh in zip(step.readings, results.readings, strict=True):
            reading.sequence.scored.append(self._complete(reading, fresh))
        drawn = dict([*zip(step.draws, results.draws, strict=True), *step.cached_draws])
        self._totals.generated_tokens += len(drawn)
        progress: dict[Task, Progress] = {}
        for sequence, task in step.advanced.items():
            own = progress.setdefault(task, Progress())
            if own.error is None and sequence in step.complete:
                try:
                    own.reports += self._conclude(task, sequence, drawn.get(sequence))
                except Exception as error:
                    progress[task] = self._fail(task, error)
        for task, own in progress.items():
            if own.error is None and task.is_done:
                own.done = True
                self.remove(task)
        return progress

    def _complete(self, reading: Reading, fresh: Scores | None) -> Scores:
        """A reading's rows, from the cache and the head; the head's are cached in turn."""
        if fresh is None:
            assert reading.cached is not None
            return reading.cached
        sequence = reading.sequence
        has_slot = reading.missing < sequence.fed
        self._cache.store_logprobs(
            sequence.slots[reading.missing[has_slot]], fresh["logprobs"][has_slot]
        )
        if reading.cached is None:
            return fresh
        for name, column in reading.cached.columns.items():
            column[reading.missing - reading.start] = fresh[name]
        return reading.cached

    def _conclude(self, task: Task, sequence: Sequence, drawn: Scores | None) -> list[Report]:
        if drawn is None:
            sequence.finish_reason = "length"
        elif drawn["ids"][0] < 0:
            raise no_token_allowed(sequence)
        else:
            sequence.append(drawn)
        if sequence.finish_reason is not None:
            self._scheduler.retire(task, sequence)
        report = task.report(sequence)
        return [] if report is None else [report]


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )
