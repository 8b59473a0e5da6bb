"""Admission and preemption: which sequences run, and which wait.

A sequence is *waiting* until it is admitted, and then *running*: it has a row in the table. If it
generates at most one token, it is *finishing* once its prefill is planned. A *preempted* one waits
again, at the front of its request's queue, and later recomputes whatever the prefix tree has
evicted. A stream whose reader has fallen behind is *backpressured*: all of its sequences wait.

Slots are promised only for the tokens that a sequence already has. When they run out, the request
with the most running sequences (or else the youngest) has one preempted. The oldest request always
keeps one, so there is always progress.
"""

from collections.abc import Iterable

from logprobe_workers.engine.scheduling.kv_manager import KVManager
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.tasks import Task

# For this many steps a request that does not fit lets later ones pass; then room is kept for it.
_STARVATION_STEPS = 32
_MOST_BLOCKED = 32  # requests that a step tries in vain to admit


class Admission:
    def __init__(self, kv: KVManager) -> None:
        self._kv, self._table = kv, kv.table
        self.tasks: dict[Task, int] = {}  # oldest first, with the order of their arrival
        self.task_of: dict[Sequence, Task] = {}  # from a sequence's first admission to its end
        self.backpressured: set[Task] = set()
        self.preemptions = self._arrivals = self._running = 0
        self._may_prefill: dict[Task, None] = {}  # may have prefilling or waiting sequences
        # For the step that is being planned: the limit on sequences, and how many count towards it.
        self._max_running = self._counted = 0
        self._every_task_runs = True

    def add(self, task: Task) -> None:
        self._arrivals += 1
        self.tasks[task] = self._arrivals
        self.note_waiting(task)

    def note_waiting(self, task: Task) -> None:
        self._may_prefill[task] = None

    def remove(self, task: Task) -> None:
        for sequence in [*task.running, *task.finishing]:
            self.finish(sequence)
        for sequence in task.waiting:
            self.task_of.pop(sequence, None)
        del self.tasks[task]
        self._may_prefill.pop(task, None)
        self.backpressured.discard(task)

    def apply_backpressure(self, task: Task) -> None:
        self.backpressured.add(task)
        task.waiting_since = None
        for sequence in reversed([*task.running]):
            self.requeue(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Send a sequence back to waiting, without counting that as a preemption."""
        self._stop_running(task := self.task_of[sequence], sequence)
        task.waiting.appendleft(sequence)
        self.note_waiting(task)

    def finish(self, sequence: Sequence) -> None:
        self._stop_running(self.task_of.pop(sequence), sequence)

    def preempt_all(self) -> None:
        for task in self.tasks:
            for sequence in reversed([*task.finishing, *task.running]):
                self._preempt(sequence)

    def tasks_to_prefill(self) -> list[Task]:
        tasks = [t for t in self._may_prefill if t.prefilling or t.next_waiting() is not None]
        self._may_prefill = dict.fromkeys(tasks)
        return [task for task in tasks if task not in self.backpressured]

    def lacks_room(self, spare_slots: int = 0) -> bool:
        """Whether the running sequences need more slots than the tree can free."""
        if self._table.promised_slots + spare_slots > self._kv.tree.available:
            return True
        return self._kv.hybrid is not None and self._kv.hybrid.lacks_room

    def begin_step(self, step: int, max_running: int, only: Task | None) -> list[Task]:
        """Preempt until the running sequences fit, and admit one for each task that has none.
        Returns the tasks with prefill to do, the least recently scheduled first."""
        self._max_running, self._counted = max_running, self._running
        while self.lacks_room():
            self._preempt_newest(self._victim())
        if not self._may_prefill:
            return []
        tasks = [task for task in self.tasks_to_prefill() if only in (None, task)]
        tasks.sort(key=lambda task: (task.last_scheduled, self.tasks[task]))
        self._every_task_runs = self._admit_idle([task for task in tasks if not task.running], step)
        return tasks

    def admit_another(self, task: Task) -> bool:
        """Admit a further sequence of a running task, unless another task waits for its first."""
        return self._every_task_runs and bool(task.running) and self._admit(task)

    def end_step(self, scheduled: Iterable[Sequence]) -> None:
        """Mark the sequences whose last work is planned as finishing, which frees their places."""
        for sequence in scheduled:
            task = self.task_of[sequence]
            is_prefilling = bool(task.prefilling) and task.prefilling[0] is sequence
            if sequence.max_tokens <= 1 and sequence in task.running and not is_prefilling:
                task.finishing[sequence] = task.running.pop(sequence)
                self._running -= 1

    def _admit_idle(self, idle: list[Task], step: int) -> bool:
        """Give each task one running sequence, longest wait first. Returns whether all got one."""
        for task in idle:
            task.waiting_since = task.waiting_since or step
        # The sort is stable: among equals, the request that was scheduled last goes last.
        idle.sort(key=lambda task: task.waiting_since or 0)
        blocked = 0
        for task in idle:
            if self._admit_first(task):
                task.waiting_since = None
                continue
            blocked += 1
            if blocked > _MOST_BLOCKED or step - (task.waiting_since or 0) >= _STARVATION_STEPS:
                break
        return not blocked

    def _admit_first(self, task: Task) -> bool:
        """Admit a task's first sequence, if need be by preempting tasks that run several."""
        while not self._admit(task):
            if self._running <= 1 or len((victim := self._victim()).running) <= 1:
                return False
            self._preempt_newest(victim)
        # A preempted generation whose tokens are all still cached needs no prefill.
        table, sequence = self._table, task.prefilling[-1]
        row = sequence.row
        if (
            table.length[row] > sequence.prompt_length
            and table.needed[row] - table.allocated[row] <= 1
        ):
            task.prefilling.pop()
            table.decoding[row] = True
        return True

    def _admit(self, task: Task) -> bool:
        sequence, table = task.next_waiting(), self._table
        if sequence is None:
            return False
        # A task's further sequences count towards the limit only if they will decode.
        counts = sequence.max_tokens > 1 or not task.running
        capacity = max(0, self._max_running - self._counted)
        if not (capacity and table.free_rows if counts else len(table.free_rows) > capacity):
            return False
        self._kv.open(sequence)
        # A watermark of one slot for each sequence keeps a new one from being preempted at once.
        if self.lacks_room(self._counted):
            self._kv.close(sequence)
            return False
        task.running[task.waiting.popleft()] = None
        task.prefilling.append(sequence)
        self.task_of[sequence] = task
        self._running += 1
        self._counted += counts
        return True

    def _victim(self) -> Task:
        return max(reversed(self.tasks), key=lambda task: len(task.running))

    def _preempt_newest(self, task: Task) -> None:
        self._preempt(next(reversed(task.running)))
        self._counted -= 1

    def _preempt(self, sequence: Sequence) -> None:
        self.requeue(sequence)
        self.preemptions += 1

    def _stop_running(self, task: Task, sequence: Sequence) -> None:
        if sequence in task.finishing:
            del task.finishing[sequence]
        else:
            del task.running[sequence]
            self._running -= 1
            if sequence in task.prefilling:
                task.prefilling.remove(sequence)
        self._kv.close(sequence)
