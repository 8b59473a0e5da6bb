"""The `History` of sliding layers: a smaller pool of near slots, each lent to a slot's token.

A sequence can go on from wherever the tokens that those layers see still have their near slots.
Those within sight of a running sequence are kept; the others go least recently used first.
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
_EVICTED_TOGETHER = 16  # as a part of the pool, since choosing means looking at all of it


class NearSlots:
    def __init__(self, count: int, span: int, tree: PrefixTree, table: SequenceTable) -> None:
        self._count, self._span, self._tree, self._table = count, span, tree, table
        self._of_slot = np.full(tree.capacity, _NONE)
        self._slot = np.full(count, _NONE)
        self._used_in = np.zeros(count, np.int64)  # steps
        self._written_in = np.zeros(count, np.int64)
        self._stack, self._free = np.arange(count), count
        # By row: where its last feed ended. The device's table has what it sees from there.
        self._reached = np.zeros(len(table.fed), np.int64)
        self._unsent: list[tuple[int, int]] = []  # rows, and the positions that they resume at

    @property
    def is_crowded(self) -> bool:
        """A quarter is kept for the tokens of a step."""
        wanted = self._table.wanted
        seen = np.minimum(wanted[wanted > self._table.fed], self._span).sum()
        return bool(seen > self._count - self._count // 4)

    def resume(self, row: int) -> int:
        fed = int(self._table.fed[row])
        if (self._in_sight(row, fed) != _NONE).all():
            return fed
        gaps = np.flatnonzero(self._of_slot[self._table.slots[row, :fed]] == _NONE)
        ends_a_whole_span = np.diff(gaps, prepend=-self._span) >= self._span
        return int(gaps[ends_a_whole_span][-1])

    def fit(self, sequence: Sequence, start: int, end: int) -> int:
        self._used_in[self._in_sight(sequence.row, start)] = self._tree.step
        self._make_room(end - start)
        return min(end, start + self._free)

    def record(self, sequence: Sequence, start: int, end: int) -> None:
        slots = self._table.slots[sequence.row, start:end]
        self._lend(slots[self._of_slot[slots] == _NONE])
        self._used_in[self._of_slot[slots]] = self._tree.step
        self._reached[sequence.row] = end
        self._unsent.append((sequence.row, start))

    def can_decode(self, rows: Ids) -> Column:
        self._make_room(len(rows))
        goes_on = self._reached[rows] == self._table.fed[rows]
        ready: Column = goes_on & (goes_on.cumsum() <= self._free)
        return ready

    def decode(self, rows: Ids, positions: Ids, slots: Ids) -> None:
        self._lend(slots)
        self._reached[rows] = positions + 1

    def describe(self, feed: Feed) -> Feed:
        rows, starts = np.array(self._unsent, np.int64).reshape(-1, 2).T
        self._unsent = []
        counts = np.minimum(starts, self._span - 1)
        cells = rows.repeat(counts), spread(starts - counts, counts)
        known = np.stack([*cells, self._of_slot[self._table.slots[cells]]])
        return replace(feed, near=replace(feed, slots=self._of_slot[feed.slots], known=known))

    def describe_probe(self, feed: Feed) -> Feed:
        return replace(feed, near=replace(feed, slots=np.array([self._count])))  # as for padding

    def leave(self, row: int) -> None:
        # Counting as used in this step would keep them from the sequence that a pause is for.
        seen = self._in_sight(row, int(self._reached[row]))
        self._used_in[seen] = np.maximum(self._used_in[seen], self._tree.step - 1)
        self._reached[row] = 0

    def forget(self, slots: Ids) -> None:
        lent = self._of_slot[slots]
        self._take_back(lent[lent != _NONE])

    def discard(self, step: int) -> None:
        self._take_back(np.flatnonzero((self._written_in >= step) & (self._slot != _NONE)))

    def _in_sight(self, row: int, position: int) -> Ids:
        seen: Ids = self._of_slot[
            self._table.slots[row, max(0, position + 1 - self._span) : position]
        ]
        return seen

    def _make_room(self, count: int) -> None:
        if self._free >= count:
            return
        is_spare = (self._slot != _NONE) & (self._used_in < self._tree.step)
        counts = np.minimum(self._reached, self._span)
        cells = np.arange(len(counts)).repeat(counts), spread(self._reached - counts, counts)
        seen = self._of_slot[self._table.slots[cells]]
        is_spare[seen[seen != _NONE]] = False
        spare = np.flatnonzero(is_spare)
        wanted = max(count - self._free, self._count // _EVICTED_TOGETHER)
        self._take_back(spare[self._used_in[spare].argsort(kind="stable")[:wanted]])

    def _lend(self, slots: Ids) -> None:
        self._free -= len(slots)
        near = self._stack[self._free : self._free + len(slots)]
        self._slot[near], self._of_slot[slots] = slots, near
        self._used_in[near] = self._written_in[near] = self._tree.step

    def _take_back(self, near: Ids) -> None:
        self._of_slot[self._slot[near]] = _NONE
        self._slot[near] = _NONE
        self._stack[self._free : self._free + len(near)] = near
        self._free += len(near)
