"""Continuous batching: each step decodes, and shares a budget of chunked prefill between requests.

`plan` preempts and admits (`Admission`), schedules decode and then prefill (`Planner`), and builds
the `Batch` for the device. `commit` takes that batch's outcome to the cache and to the requests
(`Committer`). Up to two steps are planned and not yet committed. A sequence that stops running in
between changes its row's epoch, so its results are dropped when they come.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from logprobe_workers.engine.batch import PROBE_TOKEN, Batch, Feed, HeadGroup, Outcome, Segment
from logprobe_workers.engine.pools import Pools, Traits
from logprobe_workers.engine.scheduling.admission import Admission
from logprobe_workers.engine.scheduling.commit import Committer, Progress
from logprobe_workers.engine.scheduling.feature_cache import CachedImage, FeatureCache
from logprobe_workers.engine.scheduling.hybrid_cache import HybridCache
from logprobe_workers.engine.scheduling.images import ImageRules, RunningImages
from logprobe_workers.engine.scheduling.kv_manager import KVManager
from logprobe_workers.engine.scheduling.plan import Plan
from logprobe_workers.engine.scheduling.planner import Budget, Planner
from logprobe_workers.engine.scheduling.score_cache import CACHED_ALTERNATIVES, ScoreCache
from logprobe_workers.engine.scheduling.sliding_window_pool import SlidingWindowPool
from logprobe_workers.engine.scheduling.state_pool import RecurrentStatePool
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.engine.scheduling.tasks import Task
from logprobe_workers.engine.scheduling.tree import PrefixTree

_SMALLEST_SHARE = 32


@dataclass(frozen=True)
class Limits:
    tokens: int  # the most prefill tokens in a step, and the most head rows for scoring them
    sequences: int  # the most that run


@dataclass(frozen=True)
class FailedStep:
    used: Limits  # its prefill tokens, and its sequences that drew
    tasks: list[Task]  # that had a part in it and are still there
    has_one_culprit: bool  # whether a single task must have caused the failure


class Scheduler:
    def __init__(
        self, pools: Pools, traits: Traits, vocab_size: int, rules: ImageRules | None = None
    ) -> None:
        alternatives = min(CACHED_ALTERNATIVES, vocab_size)
        self.tree = PrefixTree(pools.slots)
        self._cache = ScoreCache(pools.slots, alternatives)
        self._table = SequenceTable(pools.rows, pools.window, alternatives, traits.rope_switch)
        self._hybrid: HybridCache | None = None
        if pools.states:
            self._hybrid = RecurrentStatePool(pools.states, self.tree, self._table)
        elif pools.sliding_slots:
            count, window = pools.sliding_slots, traits.sliding_window
            self._hybrid = SlidingWindowPool(count, window, self.tree, self._table)
        self.features = FeatureCache(pools.feature_tokens)
        self._images = RunningImages(self._table, self.features, rules or ImageRules(), vocab_size)
        kv = KVManager(
            self.tree, self._cache, self._table, self._images, traits.shares_prefixes, self._hybrid
        )
        self.admission = Admission(kv)
        self.committer = Committer(kv, self.admission)
        self._planner = Planner(kv, traits.whole_prompts)
        self._plans: deque[tuple[Plan, Batch]] = deque()

    @property
    def can_plan_ahead(self) -> bool:
        """Whether there is more to do, and none of it needs a token that is still being drawn."""
        table = self._table
        rows = np.flatnonzero(table.decoding)
        is_drawing = table.needed[rows] > table.length[rows]
        waits = is_drawing & ~(table.has_tail & table.can_overlap)[rows]
        has_work = len(rows) > 0 or bool(self.admission.tasks_to_prefill())
        return has_work and not waits.any() and not self.admission.lacks_room()

    def plan(self, limits: Limits, only: Task | None = None) -> Batch:
        """Plan a step for all tasks, or for `only` one while the others are preempted."""
        self.tree.step += 1
        plan = Plan(self.tree.step, is_ahead=bool(self._plans))
        # All preemption happens before anything is planned, so a plan never has to be taken apart.
        to_prefill = self.admission.begin_step(plan.number, limits.sequences, only)
        self._planner.decode(plan, limits.tokens)
        if to_prefill:
            self._prefill(plan, deque(to_prefill), limits.tokens)
        batch = plan.build(self._table, self._images, self._hybrid)
        self._plans.append((plan, batch))
        self.admission.end_step(plan.scheduled)
        return batch

    def commit(self, batch: Batch, outcome: Outcome) -> dict[Task, Progress]:
        plan, oldest = self._plans.popleft()
        assert batch is oldest
        self.tree.confirm(plan.number)
        return self.committer.commit(plan, batch, outcome)

    def undo(self) -> FailedStep:
        """Take back all planned steps, since the oldest failed, and preempt every sequence."""
        plan, table = self._plans[0][0], self._table
        decoded = plan.decoded[0]
        staying = decoded[table.epoch[decoded] == plan.epochs[decoded]].tolist()
        sequences = [*(table.sequences[row] for row in staying), *plan.scheduled]
        owners = list(dict.fromkeys(map(self.admission.task_of.get, sequences)))
        has_one_culprit = len(owners) == 1 and len(staying) == len(decoded) and not plan.is_ahead
        drawing = len(decoded) + len(plan.drawing)
        self.admission.preempt_all()
        self.tree.discard(plan.number)
        if self._hybrid is not None:
            self._hybrid.discard(plan.number)
        table.forget_sent()
        for planned, batch in self._plans:
            scored = [scoring.slots for scoring in planned.scoring.values()]
            self._cache.withdraw(batch.head_slots, np.concatenate([decoded[:0], *scored]))
        self._plans.clear()
        tasks = [task for task in owners if task is not None]
        return FailedStep(Limits(plan.prefill_tokens, drawing), tasks, has_one_culprit)

    def tasks_wanting(self, image: CachedImage) -> set[Task]:
        rows = (row for row, wanted in self.features.wanted.items() if wanted == image)
        return {self.admission.task_of[self._table.sequences[row]] for row in rows}

    def flush_cache(self) -> None:
        """Send every sequence back to waiting, and empty the caches. No step may be planned."""
        assert not self._plans
        for task in self.admission.tasks:
            for sequence in reversed([*task.running]):
                self.admission.requeue(sequence)
        self.tree.clear()
        self.features.clear()

    def abort_generations(self) -> None:
        """Make each sample's next token its last."""
        for task in self.admission.tasks:
            task.is_aborted = True
        self._table.next_check_at[:] = 0

    def dummy_step(self) -> Batch:
        """A step of one token for no request, to check the device. Nothing may be running."""
        slots = self.tree.reserve(1)
        self.tree.free_detached(slots)
        feed = Feed.of([Segment(slots, 0)], np.array([PROBE_TOKEN]))
        if self._hybrid is not None:
            self._hybrid.forget(slots)
            feed = self._hybrid.add_to_dummy(feed)
        return Batch(self.tree.step, feed, slots, 1, (HeadGroup(feed.rows, rows=feed.rows),))

    def _prefill(self, plan: Plan, tasks: deque[Task], budget: int) -> None:
        """Share the budget evenly, in rounds: what some tasks leave goes to the others."""
        left, turns, even = Budget(budget, budget), 0, 0
        while tasks and left.tokens > 0 and left.head_rows > 0:
            if not turns:
                turns = len(tasks)
                even = max(min(left.tokens, left.head_rows) // turns, _SMALLEST_SHARE)
            turns -= 1
            granted = Budget(min(even, left.tokens), min(even, left.head_rows))
            share = Budget(granted.tokens, granted.head_rows)
            task = tasks.popleft()
            if self._prefill_task(plan, task, share) and share != granted:
                tasks.append(task)
            left.tokens -= granted.tokens - share.tokens
            left.head_rows -= granted.head_rows - share.head_rows
        plan.prefill_tokens = budget - min(left.tokens, left.head_rows)

    def _prefill_task(self, plan: Plan, task: Task, share: Budget) -> bool:
        """Spend a share on a task's prompts, and admit more. Returns whether it could use more."""
        while task.prefilling or self.admission.admit_another(task):
            task.last_scheduled = plan.number
            if not self._planner.schedule(plan, task.prefilling[0], share):
                return True
            task.prefilling.popleft()
        return False
