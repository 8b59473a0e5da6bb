"""Keeps each row's slots in step with the prefix tree.

A private generation takes loose slots, many rows at a time, and needs no token to do so. They are
attached as one run when it ends, or when another sequence arrives at the point where they begin.
"""

from dataclasses import replace

from logprobe_workers.engine.scheduling.history import History
from logprobe_workers.engine.scheduling.score_cache import ScoreCache
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.engine.scheduling.tree import PrefixTree, Run
from logprobe_workers.messages.jobs import Ids


class Paths:
    def __init__(
        self,
        tree: PrefixTree,
        cache: ScoreCache,
        table: SequenceTable,
        shares_prefixes: bool,
        history: History | None = None,
    ) -> None:
        self.history = history
        self._tree = tree
        self._cache = cache
        self._table = table
        self._shares_prefixes = shares_prefixes
        self._tips: dict[int, Run] = {}  # by row

    def open(self, sequence: Sequence) -> int:
        """Give the sequence a row, and as much of its path as the tree holds."""
        sequence.feed_last |= not self._shares_prefixes
        row = self._table.enter(sequence)
        namespace = sequence.namespace
        if self._table.rope_switch is not None:
            namespace = replace(namespace, is_long=bool(self._table.is_long(row)))
        self._tips[row] = self._tree.root(namespace if self._shares_prefixes else None)
        self.follow(row)
        return row

    def close(self, sequence: Sequence) -> None:
        row, table = sequence.row, self._table
        self.publish(row)
        if self.history is not None:
            self.history.leave(row)
        tip = self._tips.pop(row)
        if table.fed[row] > tip.end:
            self._tree.give_back(table.slots[row, tip.end : table.fed[row]])
        self._tree.release(tip)
        table.leave(sequence)

    def follow(self, row: int) -> None:
        """Take as much more of the row's tokens as the tree holds."""
        table = self._table
        while True:
            unfed = table.tokens[row, table.fed[row] : table.wanted[row]]
            tip, slots = self._tree.descend(self._tips[row], unfed)
            if not len(slots):
                return
            self._tips[row] = tip
            table.append_cached(row, slots)
            if tip.writer is None:
                return
            self.publish(tip.writer)

    def extend(self, row: int, count: int) -> None:
        """Give new slots to tokens that `follow` did not find. They enter the tree at once, so a
        later sequence of the same step finds them there."""
        table, slots = self._table, self._reserve(count)
        new = row, slice(table.fed[row], table.fed[row] + count)
        table.slots[new] = slots
        table.fed[row] += count
        self._tips[row] = self._tree.attach(self._tips[row], table.tokens[new], slots)

    def extend_private(self, rows: Ids) -> tuple[Ids, Ids]:
        """One loose slot for each row. Returns the positions and the slots."""
        positions, slots = self._table.fed[rows], self._reserve(len(rows))
        self._table.slots[rows, positions] = slots
        self._table.fed[rows] = positions + 1
        return positions, slots

    def try_private(self, row: int) -> None:
        if (tip := self._tips[row]).is_private:
            tip.writer, self._table.private[row] = row, True

    def link(self, row: int) -> None:
        """A row that ran ahead has learnt its token. If another sequence has meanwhile brought the
        same one, the row's own slot goes, and what it was drawing from there."""
        table, tip = self._table, self._tips[row]
        if table.private[row] or table.fed[row] == tip.end:
            return
        if table.tokens[row, tip.end : tip.end + 1].tobytes() not in tip.children:
            self.publish(row)
            self.try_private(row)
            return
        if self.history is not None:
            self.history.leave(row)
        self._tree.give_back(table.slots[row, tip.end : table.fed[row]])
        table.fed[row], table.wanted[row], table.decoding[row] = tip.end, table.length[row], True
        table.epoch[row] += 1

    def publish(self, row: int) -> None:
        """Attach those of the row's loose slots whose tokens are known."""
        table, tip = self._table, self._tips[row]
        if tip.writer == row:
            tip.writer, table.private[row], table.wake_at[row] = None, False, 0
        known = row, slice(tip.end, min(table.fed[row], table.length[row]))
        tokens = table.tokens[known]
        if len(tokens) and tokens[:1].tobytes() not in tip.children:
            self._tips[row] = self._tree.attach(tip, tokens, table.slots[known])

    def _reserve(self, count: int) -> Ids:
        slots = self._tree.reserve(count)
        self._cache.forget(slots)
        if self.history is not None:
            self.history.forget(slots)
        return slots
