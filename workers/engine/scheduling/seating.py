"""Which sequences run, and which wait.

A running sequence is promised slots only for the tokens it already has. When slots run out, the
request with the most sequences (or else the youngest) pauses one, which later resumes from
whatever the tree still holds. The oldest request always keeps one, so there is always progress.
"""

from collections.abc import Iterable

from logprobe_workers.engine.scheduling.paths import Paths
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.engine.scheduling.tasks import Task
from logprobe_workers.engine.scheduling.tree import PrefixTree

# For this many steps a request that does not fit lets later ones pass; then room is kept for it.
_PATIENCE = 32


class Seating:
    def __init__(self, tree: PrefixTree, table: SequenceTable, paths: Paths) -> None:
        self._tree = tree
        self._table = table
        self._paths = paths
        self.tasks: dict[Task, int] = {}  # oldest first, with the order of their arrival
        self.owners: dict[Sequence, Task] = {}  # of the sequences that have begun and not ended
        self.held: set[Task] = set()  # their readers are behind, so they have no seat
        self.pauses = 0
        self._arrivals = 0
        self._hungry: dict[Task, None] = {}  # all that may have prompts left, or waiting sequences
        self._active = 0
        # For the step that is being planned:
        self._seats = self._seats_taken = 0
        self._everyone_runs = True

    def add(self, task: Task) -> None:
        self._arrivals += 1
        self.tasks[task] = self._arrivals
        self.expect_more(task)

    def expect_more(self, task: Task) -> None:
        self._hungry[task] = None

    def remove(self, task: Task) -> None:
        for sequence in [*task.active, *task.closing]:
            self.retire(sequence)
        for sequence in task.waiting:
            self.owners.pop(sequence, None)
        del self.tasks[task]
        self._hungry.pop(task, None)
        self.held.discard(task)

    def hold(self, task: Task) -> None:
        self.held.add(task)
        task.idle_since = None
        for sequence in reversed([*task.active]):
            self.restart(sequence)

    def restart(self, sequence: Sequence) -> None:
        """It finds its way through the tree again. Unlike a pause, this is no want of room."""
        self._unseat(task := self.owners[sequence], sequence)
        task.waiting.appendleft(sequence)
        self.expect_more(task)

    def retire(self, sequence: Sequence) -> None:
        self._unseat(self.owners.pop(sequence), sequence)

    def pause_all(self) -> None:
        for task in self.tasks:
            for sequence in reversed([*task.closing, *task.active]):
                self._pause(sequence)

    def hungry(self) -> list[Task]:
        tasks = [task for task in self._hungry if task.prompting or task.next_waiting() is not None]
        self._hungry = dict.fromkeys(tasks)
        return [task for task in tasks if task not in self.held]

    def begin_step(self, step: int, seats: int, only: Task | None) -> list[Task]:
        """Returns the tasks that have prompts to run, in the order in which to serve them."""
        self._seats, self._seats_taken = seats, self._active
        while self.lacks_room():
            self._pause_last(self._greediest())
        if not self._hungry:
            return []
        tasks = [task for task in self.hungry() if only in (None, task)]
        tasks.sort(key=lambda task: (task.last_served, self.tasks[task]))
        self._everyone_runs = self._start_idle([task for task in tasks if not task.active], step)
        return tasks

    def admit_another(self, task: Task) -> bool:
        return self._everyone_runs and bool(task.active) and self._admit(task)

    def end_step(self, advanced: Iterable[Sequence]) -> None:
        """A sequence whose last work is planned frees its seat, and is not worth pausing."""
        for sequence in advanced:
            task = self.owners[sequence]
            is_prompting = bool(task.prompting) and task.prompting[0] is sequence
            if sequence.max_tokens <= 1 and sequence in task.active and not is_prompting:
                task.closing[sequence] = task.active.pop(sequence)
                self._active -= 1

    def _start_idle(self, idle: list[Task], step: int) -> bool:
        """Give each request one running sequence, longest wait first, at the cost of requests
        that have several. Returns whether all got one."""
        for task in idle:
            task.idle_since = task.idle_since or step
        # The sort is stable: among equals, a request that has just had its turn goes last.
        idle.sort(key=lambda task: task.idle_since or 0)
        blocked = 0
        for task in idle:
            if self._start(task):
                task.idle_since = None
                continue
            blocked += 1
            if blocked > _PATIENCE or step - (task.idle_since or 0) >= _PATIENCE:
                break
        return not blocked

    def _start(self, task: Task) -> bool:
        while not self._admit(task):
            if self._active <= 1 or len((greediest := self._greediest()).active) <= 1:
                return False
            self._pause_last(greediest)
        # A generation that was paused for a moment goes on with the others, outside the budget.
        table, row = self._table, task.prompting[-1].row
        if table.length[row] > task.prompting[-1].given and table.wanted[row] - table.fed[row] <= 1:
            task.prompting.pop()
            table.decoding[row] = True
        return True

    def _admit(self, task: Task) -> bool:
        sequence, table = task.next_waiting(), self._table
        if sequence is None:
            return False
        # Further sequences that end in the step which completes their prompt need no seat.
        needs_seat = sequence.max_tokens > 1 or not task.active
        seats_left = max(0, self._seats - self._seats_taken)
        if not (seats_left and table.free if needs_seat else len(table.free) > seats_left):
            return False
        self._paths.open(sequence)
        # One spare slot per seat keeps a newcomer from being paused again at once.
        if self.lacks_room(self._seats_taken):
            self._paths.close(sequence)
            return False
        task.active[task.waiting.popleft()] = None
        task.prompting.append(sequence)
        self.owners[sequence] = task
        self._active += 1
        self._seats_taken += needs_seat
        return True

    def _greediest(self) -> Task:
        return max(reversed(self.tasks), key=lambda task: len(task.active))

    def _pause_last(self, task: Task) -> None:
        self._pause(next(reversed(task.active)))
        self._seats_taken -= 1

    def _pause(self, sequence: Sequence) -> None:
        self.restart(sequence)
        self.pauses += 1

    def lacks_room(self, spare_slots: int = 0) -> bool:
        if self._table.unfed + spare_slots > self._tree.available:
            return True
        return self._paths.history is not None and self._paths.history.is_crowded

    def _unseat(self, task: Task, sequence: Sequence) -> None:
        if sequence in task.closing:
            del task.closing[sequence]
        else:
            del task.active[sequence]
            self._active -= 1
            if sequence in task.prompting:
                task.prompting.remove(sequence)
        self._paths.close(sequence)
