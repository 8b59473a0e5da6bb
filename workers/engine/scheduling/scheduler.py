"""Decides who runs in a step: generations first, then prompts, shared evenly between requests.

A running sequence is promised slots only for the tokens it already has. When slots run out, the
request with the most sequences (or else the youngest) pauses one, which later resumes from
whatever the tree still holds. The oldest request always keeps one, so there is always progress.
"""

from collections import deque

from workers.engine.scheduling.planner import Allowance, Planner
from workers.engine.scheduling.score_cache import ScoreCache
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.step import Step
from workers.engine.scheduling.tasks import Task
from workers.engine.scheduling.tree import PrefixTree

_SMALLEST_SHARE = 32
# Cached sequences use up no budget, so their number is bounded apart.
_ADMISSIONS_PER_STEP = 1024
# For this many steps a request that does not fit lets later ones pass; then room is kept for it.
_PATIENCE = 32


class Scheduler:
    def __init__(
        self,
        tree: PrefixTree,
        cache: ScoreCache,
        *,
        max_sequences: int,
        whole_prompts: bool = False,
        shares_prefixes: bool = True,
    ) -> None:
        self._tree = tree
        self._planner = Planner(tree, cache, whole_prompts)
        self._max_sequences = max_sequences
        self._shares_prefixes = shares_prefixes
        self.tasks: list[Task] = []  # oldest first
        self.pauses = 0
        self._steps = 0
        # Recounted for every step:
        self._promised = 0
        self._seats_taken = 0
        self._admissions_left = 0

    def plan(self, budget: int, only: Task | None = None) -> Step:
        """Plan a step of `budget` prompt tokens and head rows, for all tasks or `only` one."""
        self._steps += 1
        step = self._planner.begin()
        tasks = self.tasks if only is None else [only]
        # All pausing happens before anything is planned, so a plan never has to be taken apart.
        self._make_room()
        everyone_runs = self._start_idle(tasks)
        self._admissions_left = _ADMISSIONS_PER_STEP if everyone_runs else 0
        for task in tasks:
            for sequence in task.active:
                if sequence.is_decoding:
                    self._advance(task, sequence, Allowance(tokens=1, rows=1))

        left = Allowance(budget, budget)
        hungry = deque(
            task
            for task in sorted(tasks, key=lambda task: task.last_served)
            if not step.complete.issuperset(task.active) or task.next_waiting() is not None
        )
        while hungry and left.tokens > 0 and left.rows > 0:
            even = max(min(left.tokens, left.rows) // len(hungry), _SMALLEST_SHARE)
            granted = Allowance(min(even, left.tokens), min(even, left.rows))
            share = Allowance(granted.tokens, granted.rows)
            task = hungry.popleft()
            if self._serve(task, share) and share != granted:
                hungry.append(task)
            left.tokens -= granted.tokens - share.tokens
            left.rows -= granted.rows - share.rows
        return step

    def retire(self, task: Task, sequence: Sequence) -> None:
        task.active.remove(sequence)
        self._release(sequence)

    def remove(self, task: Task) -> None:
        self.tasks.remove(task)
        for sequence in task.active:
            self._release(sequence)
        task.active.clear()

    def undo(self) -> None:
        """Take back the step last planned. Sequences find their way again through the tree."""
        step = self._planner.step
        for reading in reversed(step.readings):
            reading.sequence.next_to_score = reading.start
        self.pause_all()
        self._tree.remove(step.inserted)

    def pause_all(self) -> None:
        for task in self.tasks:
            while task.active:
                self._pause(task)

    def _make_room(self) -> None:
        self._promised = sum(sequence.unfed for task in self.tasks for sequence in task.active)
        self._seats_taken = sum(len(task.active) for task in self.tasks)
        while self._promised > self._tree.available:
            self._pause(self._greediest())

    def _start_idle(self, tasks: list[Task]) -> bool:
        """Give each request one running sequence, longest wait first, at the cost of requests
        that have several. Returns whether all got one."""
        idle = [task for task in tasks if not task.active]
        for task in idle:
            task.idle_since = task.idle_since or self._steps
        # Among equals, a request that has just had its turn goes last.
        idle.sort(key=lambda task: (task.idle_since, task.last_served))
        blocked = 0
        for task in idle:
            if self._start(task):
                task.idle_since = None
                continue
            blocked += 1
            if blocked > _PATIENCE or self._steps - (task.idle_since or 0) >= _PATIENCE:
                break
        return not blocked

    def _start(self, task: Task) -> bool:
        while not self._admit(task):
            if len((greediest := self._greediest()).active) <= 1:
                return False
            self._pause(greediest)
        return True

    def _greediest(self) -> Task:
        return max(reversed(self.tasks), key=lambda task: len(task.active))

    def _pause(self, task: Task) -> None:
        sequence = task.active.pop()
        self._promised -= sequence.unfed
        self._seats_taken -= 1
        self._release(sequence)
        task.waiting.appendleft(sequence)
        self.pauses += 1

    def _release(self, sequence: Sequence) -> None:
        self._tree.release(sequence.path)
        sequence.fed = 0

    def _admit(self, task: Task) -> bool:
        sequence = task.next_waiting()
        if sequence is None:
            return False
        # Further sequences that end in the step which completes their prompt need no seat.
        generates = sequence.continuation is not None and sequence.continuation.max_tokens > 1
        needs_seat = generates or not task.active
        if needs_seat and self._seats_taken >= self._max_sequences:
            return False
        if not self._shares_prefixes:
            sequence.salt, sequence.feed_last = object(), True
        self._planner.follow_tree(sequence, task.active[-1] if task.active else None)
        # One spare slot per seat keeps a newcomer from being paused again at once.
        if sequence.unfed + self._promised + self._seats_taken > self._tree.available:
            self._release(sequence)
            return False
        task.active.append(task.waiting.popleft())
        self._promised += sequence.unfed
        self._seats_taken += needs_seat
        return True

    def _serve(self, task: Task, share: Allowance) -> bool:
        """Spend a share on a task's prompts; return whether the task could use more."""
        complete = self._planner.step.complete
        for sequence in task.active:
            if sequence not in complete and not self._advance(task, sequence, share):
                return True
        while self._admissions_left and task.active and self._admit(task):
            self._admissions_left -= 1
            if not self._advance(task, task.active[-1], share):
                return True
        return False

    def _advance(self, task: Task, sequence: Sequence, allowance: Allowance) -> bool:
        step, unfed = self._planner.step, sequence.unfed
        if not sequence.is_decoding:
            task.last_served = self._steps
        step.advanced[sequence] = task
        if complete := self._planner.advance(sequence, allowance):
            step.complete.add(sequence)
        self._promised -= unfed - sequence.unfed
        return complete
