"""The `HybridCache` of sliding-window layers: a smaller pool of slots for their keys and values.

Each sliding slot is mapped to a slot of the tree. A sequence can resume wherever a whole window of
tokens is still mapped. The windows of running sequences are kept; the rest is evicted in LRU order.
"""

from dataclasses import replace

import numpy as np

from logprobe_workers.engine.batch import Feed, spread
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.engine.scheduling.tree import PrefixTree
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.messages.reports import Column

_NONE = -1
_EVICTED_TOGETHER = 16  # a sixteenth of the pool at least, since choosing scans all of it


class SlidingWindowPool:
    def __init__(self, count: int, window: int, tree: PrefixTree, table: SequenceTable) -> None:
        self._count, self._window, self._tree, self._table = count, window, tree, table
        self._of_slot = np.full(tree.capacity, _NONE)
        self._slot = np.full(count, _NONE)
        self._used_in = np.zeros(count, np.int64)  # steps
        self._written_in = np.zeros(count, np.int64)
        self._stack, self._free_count = np.arange(count), count
        # By row: where its last feed ended. The device's table has what it sees from there.
        self._reached = np.zeros(len(table.fed), np.int64)
        self._unsent: list[tuple[int, int]] = []  # rows, and the positions that they resume at

    @property
    def lacks_room(self) -> bool:
        """Whether the running windows leave less than a quarter of the pool for new tokens."""
        wanted = self._table.wanted
        seen = np.minimum(wanted[wanted > self._table.fed], self._window).sum()
        return bool(seen > self._count - self._count // 4)

    def resume(self, row: int) -> int:
        fed = int(self._table.fed[row])
        if (self._window_before(row, fed) != _NONE).all():
            return fed
        gaps = np.flatnonzero(self._of_slot[self._table.slots[row, :fed]] == _NONE)
        ends_a_whole_window = np.diff(gaps, prepend=-self._window) >= self._window
        return int(gaps[ends_a_whole_window][-1])

    def fit(self, sequence: Sequence, start: int, end: int) -> int:
        self._used_in[self._window_before(sequence.row, start)] = self._tree.step
        self._make_room(end - start)
        return min(end, start + self._free_count)

    def record(self, sequence: Sequence, start: int, end: int) -> None:
        slots = self._table.slots[sequence.row, start:end]
        self._allocate(slots[self._of_slot[slots] == _NONE])
        self._used_in[self._of_slot[slots]] = self._tree.step
        self._reached[sequence.row] = end
        self._unsent.append((sequence.row, start))

    def can_decode(self, rows: Ids) -> Column:
        self._make_room(len(rows))
        goes_on = self._reached[rows] == self._table.fed[rows]
        ready: Column = goes_on & (goes_on.cumsum() <= self._free_count)
        return ready

    def decode(self, rows: Ids, positions: Ids, slots: Ids) -> None:
        self._allocate(slots)
        self._reached[rows] = positions + 1

    def describe(self, feed: Feed) -> Feed:
        rows, starts = np.array(self._unsent, np.int64).reshape(-1, 2).T
        self._unsent = []
        counts = np.minimum(starts, self._window - 1)
        cells = rows.repeat(counts), spread(starts - counts, counts)
        known = np.stack([*cells, self._of_slot[self._table.slots[cells]]])
        return replace(feed, sliding=replace(feed, slots=self._of_slot[feed.slots], known=known))

    def describe_probe(self, feed: Feed) -> Feed:
        return replace(feed, sliding=replace(feed, slots=np.array([self._count])))  # as for padding

    def leave(self, row: int) -> None:
        # Counting as used in this step would keep them from the sequence that preempts this one.
        seen = self._window_before(row, int(self._reached[row]))
        self._used_in[seen] = np.maximum(self._used_in[seen], self._tree.step - 1)
        self._reached[row] = 0

    def forget(self, slots: Ids) -> None:
        mapped = self._of_slot[slots]
        self._free_slots(mapped[mapped != _NONE])

    def discard(self, step: int) -> None:
        self._free_slots(np.flatnonzero((self._written_in >= step) & (self._slot != _NONE)))

    def _window_before(self, row: int, position: int) -> Ids:
        seen: Ids = self._of_slot[
            self._table.slots[row, max(0, position + 1 - self._window) : position]
        ]
        return seen

    def _make_room(self, count: int) -> None:
        if self._free_count >= count:
            return
        is_evictable = (self._slot != _NONE) & (self._used_in < self._tree.step)
        counts = np.minimum(self._reached, self._window)
        cells = np.arange(len(counts)).repeat(counts), spread(self._reached - counts, counts)
        seen = self._of_slot[self._table.slots[cells]]
        is_evictable[seen[seen != _NONE]] = False
        evictable = np.flatnonzero(is_evictable)
        wanted = max(count - self._free_count, self._count // _EVICTED_TOGETHER)
        self._free_slots(evictable[self._used_in[evictable].argsort(kind="stable")[:wanted]])

    def _allocate(self, slots: Ids) -> None:
        self._free_count -= len(slots)
        sliding = self._stack[self._free_count : self._free_count + len(slots)]
        self._slot[sliding], self._of_slot[slots] = slots, sliding
        self._used_in[sliding] = self._written_in[sliding] = self._tree.step

    def _free_slots(self, sliding: Ids) -> None:
        self._of_slot[self._slot[sliding]] = _NONE
        self._slot[sliding] = _NONE
        self._stack[self._free_count : self._free_count + len(sliding)] = sliding
        self._free_count += len(sliding)
