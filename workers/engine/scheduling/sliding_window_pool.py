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
    def __init__(self, count: int, width: int, tree: PrefixTree, table: SequenceTable) -> None:
        self._count, self._width, self._tree, self._table = count, width, tree, table
        self._sliding_slot = np.full(tree.capacity, _NONE)  # by slot of the tree
        self._tree_slot = np.full(count, _NONE)  # by sliding slot
        self._used_in = np.zeros(count, np.int64)  # steps
        self._written_in = np.zeros(count, np.int64)
        self._stack, self._free_count = np.arange(count), count
        # By row: where its last feed ended. The device's table holds the window that ends there.
        self._reached = np.zeros(len(table.allocated), np.int64)
        self._unsent: list[tuple[int, int]] = []  # rows, and the positions that they resume at

    @property
    def lacks_room(self) -> bool:
        """Whether the running windows leave less than a quarter of the pool for new tokens."""
        needed = self._table.needed
        in_window = np.minimum(needed[needed > self._table.allocated], self._width).sum()
        return bool(in_window > self._count - self._count // 4)

    def resume(self, row: int) -> int:
        fed = int(self._table.allocated[row])
        if (self._window_before(row, fed) != _NONE).all():
            return fed
        gaps = np.flatnonzero(self._sliding_slot[self._table.slots[row, :fed]] == _NONE)
        ends_a_whole_window = np.diff(gaps, prepend=-self._width) >= self._width
        return int(gaps[ends_a_whole_window][-1])

    def make_room_for(self, sequence: Sequence, start: int, end: int) -> int:
        self._used_in[self._window_before(sequence.row, start)] = self._tree.step
        self._make_room(end - start)
        return min(end, start + self._free_count)

    def allocate(self, sequence: Sequence, start: int, end: int) -> None:
        slots = self._table.slots[sequence.row, start:end]
        self._allocate(slots[self._sliding_slot[slots] == _NONE])
        self._used_in[self._sliding_slot[slots]] = self._tree.step
        self._reached[sequence.row] = end
        self._unsent.append((sequence.row, start))

    def can_decode(self, rows: Ids) -> Column:
        self._make_room(len(rows))
        goes_on = self._reached[rows] == self._table.allocated[rows]
        ready: Column = goes_on & (goes_on.cumsum() <= self._free_count)
        return ready

    def decode(self, rows: Ids, positions: Ids, slots: Ids) -> None:
        self._allocate(slots)
        self._reached[rows] = positions + 1

    def add_to_feed(self, feed: Feed) -> Feed:
        rows, starts = np.array(self._unsent, np.int64).reshape(-1, 2).T
        self._unsent = []
        counts = np.minimum(starts, self._width - 1)
        cells = rows.repeat(counts), spread(starts - counts, counts)
        updates = np.stack([*cells, self._sliding_slot[self._table.slots[cells]]])
        return replace(
            feed, sliding=replace(feed, slots=self._sliding_slot[feed.slots], table_updates=updates)
        )

    def add_to_dummy(self, feed: Feed) -> Feed:
        return replace(feed, sliding=replace(feed, slots=np.array([self._count])))  # as for padding

    def leave(self, row: int) -> None:
        # They count as used in the last step, so that they can be evicted in this one.
        in_window = self._window_before(row, int(self._reached[row]))
        self._used_in[in_window] = np.maximum(self._used_in[in_window], self._tree.step - 1)
        self._reached[row] = 0

    def forget(self, slots: Ids) -> None:
        mapped = self._sliding_slot[slots]
        self._free_slots(mapped[mapped != _NONE])

    def discard(self, step: int) -> None:
        self._free_slots(np.flatnonzero((self._written_in >= step) & (self._tree_slot != _NONE)))

    def _window_before(self, row: int, position: int) -> Ids:
        in_window: Ids = self._sliding_slot[
            self._table.slots[row, max(0, position + 1 - self._width) : position]
        ]
        return in_window

    def _make_room(self, count: int) -> None:
        if self._free_count >= count:
            return
        is_evictable = (self._tree_slot != _NONE) & (self._used_in < self._tree.step)
        counts = np.minimum(self._reached, self._width)
        cells = np.arange(len(counts)).repeat(counts), spread(self._reached - counts, counts)
        in_window = self._sliding_slot[self._table.slots[cells]]
        is_evictable[in_window[in_window != _NONE]] = False
        evictable = np.flatnonzero(is_evictable)
        needed = max(count - self._free_count, self._count // _EVICTED_TOGETHER)
        self._free_slots(evictable[self._used_in[evictable].argsort(kind="stable")[:needed]])

    def _allocate(self, slots: Ids) -> None:
        self._free_count -= len(slots)
        sliding = self._stack[self._free_count : self._free_count + len(slots)]
        self._tree_slot[sliding], self._sliding_slot[slots] = slots, sliding
        self._used_in[sliding] = self._written_in[sliding] = self._tree.step

    def _free_slots(self, sliding: Ids) -> None:
        self._sliding_slot[self._tree_slot[sliding]] = _NONE
        self._tree_slot[sliding] = _NONE
        self._stack[self._free_count : self._free_count + len(sliding)] = sliding
        self._free_count += len(sliding)
