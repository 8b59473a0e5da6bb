"""The `HybridCache` of recurrent layers: a small pool of states, each saved after a token.

A state is saved where a step leaves a sequence, at a prompt's end, and where the request's later
sequences will branch off. A sequence with a tail updates its state in place. No state is evicted
while a sequence will resume from it, nor in a step that uses it.
"""

from dataclasses import replace

import numpy as np

from logprobe_workers.engine.batch import NO_STATE, Feed, StateMoves
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.engine.scheduling.tree import PrefixTree
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.messages.reports import Column

# Other requests branch off a prompt at places that we cannot know, most often near its end: a chat
# template writes an earlier turn otherwise than it wrote the last.
_BEFORE_THE_END = (8, 64, 512, 4096, 32768)
_LEAST_SAVING = 16  # tokens, for such a guess


class RecurrentStatePool:
    lacks_room = False  # `Pools.max_running` limits the sequences instead

    def __init__(self, count: int, tree: PrefixTree, table: SequenceTable) -> None:
        self._count, self._tree, self._table = count, tree, table
        self._state_of = np.full(tree.capacity, NO_STATE)  # by slot of the tree
        self._fed_in = np.zeros(tree.capacity, np.int64)  # steps, as are the next two
        self._used_in = np.zeros(count, np.int64)
        self._written_in = np.zeros(count, np.int64)
        self._tree_slot = np.full(count, -1)  # by state
        self._is_shared = np.zeros(count, np.bool_)  # others may want it, so it is never updated
        self._priority = np.full(count, -1)  # the lowest is evicted first
        self._clock = 0  # counts the states that were saved
        self._of_row = np.full(len(table.allocated), NO_STATE)  # by row: the state it resumes from
        self._sources: list[int] = []  # by segment of this step, which may feed a row twice
        self._forks: list[int] = []  # of the sequence that is being planned

    def resume(self, row: int) -> int:
        path = self._table.slots[row, : self._table.allocated[row]]
        if len(path) and self._state_of[path[-1]] != NO_STATE:
            return len(path)
        # What this very step feeds can still be made to save its state.
        usable = (self._state_of[path] != NO_STATE) | (self._fed_in[path] == self._tree.step)
        return int(np.flatnonzero(usable).max(initial=-1)) + 1

    def make_room_for(self, sequence: Sequence, start: int, end: int) -> int:
        source, lacks_source = self._before(sequence.row, start), False
        if source != NO_STATE:
            self._used_in[source] = self._tree.step
        elif start:
            lacks_source = True
        room, fed = len(self._evictable()) - lacks_source, int(self._table.allocated[sequence.row])
        # Where it leaves the cached path, others are likely to, and also after an image.
        forks = *sequence.forks(), fed, *(placed.stop for placed in sequence.images)
        self._forks = sorted({fork for fork in forks if fork > start})
        stops = [*(fork for fork in self._forks if fork < end), end]
        return start if room <= 0 else stops[min(room, len(stops)) - 1]

    def allocate(self, sequence: Sequence, start: int, end: int) -> None:
        row, table = sequence.row, self._table
        path = table.slots[row]
        if start and self._before(row, start) == NO_STATE:
            self._save(path[start - 1])
        self._sources.append(source := self._before(row, start))
        if source not in (NO_STATE, self._of_row[row]):
            self._is_shared[source], self._priority[source] = True, self._clock + self._count
        elif source != NO_STATE and not self._is_shared[source]:
            self._priority[source] = -1
        self._fed_in[path[start:end]] = self._tree.step
        forks = [fork for fork in self._forks if fork <= end]
        for fork in forks:
            self._priority[self._save(path[fork - 1])] += self._count
        self._of_row[row] = NO_STATE
        if end < table.needed[row] or sequence.max_tokens > 1:
            self._of_row[row] = self._save(path[end - 1], is_shared=end == sequence.prompt_length)
        guesses = [sequence.prompt_length]
        if not sequence.forks():
            places = (sequence.prompt_length - back for back in _BEFORE_THE_END)
            guesses += [place for place in places if place >= start + _LEAST_SAVING]
        for place in guesses if sequence.feed_last else ():
            # Half of the pool is left for what the step cannot do without.
            if start < place <= end and len(self._evictable()) > self._count // 2:
                self._save(path[place - 1])

    def can_decode(self, rows: Ids) -> Column:
        ready: Column = self._state_of[self._last_slots(rows)] != NO_STATE
        return ready

    def decode(self, rows: Ids, positions: Ids, slots: Ids) -> None:
        before = self._table.slots[rows, positions - 1]
        states = self._state_of[before]
        self._sources += states.tolist()
        self._used_in[states] = self._tree.step
        if (shared := np.flatnonzero(self._is_shared[states])).size:
            evictable = self._evictable()
            copies = evictable[self._priority[evictable].argsort(kind="stable")[: len(shared)]]
            states[shared[: len(copies)]] = copies  # the rest are given up, which costs only time
        self._move(states, slots)
        self._of_row[rows], self._is_shared[states] = states, False

    def add_to_feed(self, feed: Feed) -> Feed:
        sources, self._sources = np.array(self._sources, np.int64), []
        return replace(feed, states=StateMoves(sources, self._state_of[feed.slots]))

    def add_to_dummy(self, feed: Feed) -> Feed:
        return feed

    def leave(self, row: int) -> None:
        self._of_row[row] = NO_STATE

    def forget(self, slots: Ids) -> None:
        states = self._state_of[slots]
        self._drop(states[states != NO_STATE])

    def discard(self, step: int) -> None:
        self._drop(np.flatnonzero(self._written_in >= step))

    def _before(self, row: int, position: int) -> int:
        return int(self._state_of[self._table.slots[row, position - 1]]) if position else NO_STATE

    def _last_slots(self, rows: Ids) -> Ids:
        slots: Ids = self._table.slots[rows, self._table.allocated[rows] - 1]
        return slots

    def _evictable(self) -> Ids:
        is_evictable = self._used_in < self._tree.step
        is_evictable[self._of_row[self._of_row != NO_STATE]] = False
        return np.flatnonzero(is_evictable)

    def _save(self, slot: int, is_shared: bool = True) -> int:
        if (state := int(self._state_of[slot])) == NO_STATE:
            evictable = self._evictable()
            state = int(evictable[self._priority[evictable].argmin()])
            self._clock += 1
            self._move(np.array([state]), np.array([slot]))
            self._is_shared[state] = is_shared
        return state

    def _move(self, states: Ids, slots: Ids) -> None:
        self._drop(states)
        self._tree_slot[states], self._state_of[slots], self._priority[states] = (
            slots,
            states,
            self._clock,
        )
        self._used_in[states] = self._written_in[states] = self._tree.step

    def _drop(self, states: Ids) -> None:
        slots = self._tree_slot[states]
        self._state_of[slots[slots >= 0]] = NO_STATE
        self._tree_slot[states] = self._priority[states] = -1
