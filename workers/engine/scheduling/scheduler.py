"""Decides who runs in a step: generations first, then prompts, shared evenly between requests.

Up to two steps are planned and not yet committed. Whatever leaves its row meanwhile changes the
row's epoch, and its results are dropped when they come.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from logprobe_workers.engine.batch import PROBE_TOKEN, Batch, Feed, Outcome, Picks, Segment
from logprobe_workers.engine.pools import Pools, Traits
from logprobe_workers.engine.scheduling.delivery import Delivery, Progress
from logprobe_workers.engine.scheduling.history import History
from logprobe_workers.engine.scheduling.near_slots import NearSlots
from logprobe_workers.engine.scheduling.paths import Paths
from logprobe_workers.engine.scheduling.plan import Plan
from logprobe_workers.engine.scheduling.planner import Allowance, Planner
from logprobe_workers.engine.scheduling.score_cache import CACHED_ALTERNATIVES, ScoreCache
from logprobe_workers.engine.scheduling.seating import Seating
from logprobe_workers.engine.scheduling.snapshots import Snapshots
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.engine.scheduling.tasks import Task
from logprobe_workers.engine.scheduling.tree import PrefixTree

_SMALLEST_SHARE = 32


@dataclass(frozen=True)
class Limits:
    tokens: int  # of prompts in a step, and head rows for them
    sequences: int  # that generate


@dataclass(frozen=True)
class Failed:
    """A step that was taken back."""

    size: Limits
    tasks: list[Task]  # that had a part in it and are still there
    is_certain: bool  # that the one task caused it


class Scheduler:
    def __init__(self, pools: Pools, traits: Traits, vocab_size: int) -> None:
        alternatives = min(CACHED_ALTERNATIVES, vocab_size)
        self.tree = PrefixTree(pools.slots)
        self._cache = ScoreCache(pools.slots, alternatives)
        self._table = SequenceTable(pools.rows, pools.window, alternatives, traits.rope_switch)
        self._history: History | None = None
        if pools.states:
            self._history = Snapshots(pools.states, self.tree, self._table)
        elif pools.near_slots:
            self._history = NearSlots(pools.near_slots, traits.span, self.tree, self._table)
        paths = Paths(self.tree, self._cache, self._table, traits.shares_prefixes, self._history)
        self.seating = Seating(self.tree, self._table, paths)
        self.delivery = Delivery(self.tree, self._cache, self._table, paths, self.seating)
        self._planner = Planner(self._table, paths, self._cache, traits.whole_prompts)
        self._plans: deque[tuple[Plan, Batch]] = deque()

    @property
    def can_plan_ahead(self) -> bool:
        """Whether there is more to do, and none of it needs a token that is still being drawn."""
        table = self._table
        rows = np.flatnonzero(table.decoding)
        waits = (table.wanted[rows] > table.length[rows]) & ~(table.private & table.runs_ahead)[
            rows
        ]
        has_work = len(rows) > 0 or bool(self.seating.hungry())
        return has_work and not waits.any() and not self.seating.lacks_room()

    def plan(self, limits: Limits, only: Task | None = None) -> Batch:
        """Plan a step for all tasks, or for `only` one while the others are paused."""
        self.tree.step += 1
        plan = Plan(self.tree.step, is_ahead=bool(self._plans))
        # All pausing happens before anything is planned, so a plan never has to be taken apart.
        hungry = self.seating.begin_step(plan.number, limits.sequences, only)
        self._planner.decode(plan, limits.tokens)
        if hungry:
            self._share(plan, deque(hungry), limits.tokens)
        batch = plan.build(self._table, self._history)
        self._plans.append((plan, batch))
        self.seating.end_step(plan.advanced)
        return batch

    def commit(self, batch: Batch, outcome: Outcome) -> dict[Task, Progress]:
        plan, oldest = self._plans.popleft()
        assert batch is oldest
        self.tree.confirm(plan.number)
        return self.delivery.deliver(plan, batch, outcome)

    def undo(self) -> Failed:
        """Take back all that is planned, since the oldest step failed. Sequences find their way
        again through the tree."""
        plan, table = self._plans[0][0], self._table
        decoded = plan.decoded[0]
        staying = decoded[table.epoch[decoded] == plan.epochs[decoded]].tolist()
        sequences = [*(table.sequences[row] for row in staying), *plan.advanced]
        owners = list(dict.fromkeys(map(self.seating.owners.get, sequences)))
        is_certain = len(owners) == 1 and len(staying) == len(decoded) and not plan.is_ahead
        drawing = len(decoded) + len(plan.drawing)
        self.seating.pause_all()
        self.tree.discard(plan.number)
        if self._history is not None:
            self._history.discard(plan.number)
        table.forget_sent()
        for planned, batch in self._plans:
            own_slots = [given.slots for given in planned.given.values()]
            self._cache.withdraw(batch.head_slots, np.concatenate([decoded[:0], *own_slots]))
        self._plans.clear()
        tasks = [task for task in owners if task is not None]
        return Failed(Limits(plan.prompt_tokens, drawing), tasks, is_certain)

    def probe(self) -> Batch:
        """A step that no request has a part in. Nothing may be running."""
        slots = self.tree.reserve(1)
        self.tree.give_back(slots)
        feed = Feed.of([Segment(slots, 0)], np.array([PROBE_TOKEN]))
        if self._history is not None:
            self._history.forget(slots)
            feed = self._history.describe_probe(feed)
        return Batch(self.tree.step, feed, slots, 1, (Picks(feed.rows, rows=feed.rows),))

    def _share(self, plan: Plan, hungry: deque[Task], budget: int) -> None:
        """In rounds: what some leave of their share is shared evenly between the others."""
        left, turns, even = Allowance(budget, budget), 0, 0
        while hungry and left.tokens > 0 and left.rows > 0:
            if not turns:
                turns = len(hungry)
                even = max(min(left.tokens, left.rows) // turns, _SMALLEST_SHARE)
            turns -= 1
            granted = Allowance(min(even, left.tokens), min(even, left.rows))
            share = Allowance(granted.tokens, granted.rows)
            task = hungry.popleft()
            if self._serve(plan, task, share) and share != granted:
                hungry.append(task)
            left.tokens -= granted.tokens - share.tokens
            left.rows -= granted.rows - share.rows
        plan.prompt_tokens = budget - min(left.tokens, left.rows)

    def _serve(self, plan: Plan, task: Task, share: Allowance) -> bool:
        """Spend a share on a task's prompts; return whether the task could use more."""
        while task.prompting or self.seating.admit_another(task):
            task.last_served = plan.number
            if not self._planner.advance(plan, task.prompting[0], share):
                return True
            task.prompting.popleft()
        return False
