"""Allocates the slots of running sequences, and keeps each one's path in the prefix tree.

A generation is *private* while nobody shares its end. It then takes loose slots, outside the tree,
which is done for many rows at once and before their tokens are known. The slots are *published*, as
one run of the tree, when it ends or when another sequence arrives at the point where they begin.
"""

from dataclasses import replace

from logprobe_workers.engine.scheduling.hybrid_cache import HybridCache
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
        hybrid: HybridCache | None = None,
    ) -> None:
        self.tree, self.cache, self.table, self.hybrid = tree, cache, table, hybrid
        self._shares_prefixes = shares_prefixes
        self._tips: dict[int, Run] = {}  # by row

    def open(self, sequence: Sequence) -> int:
        """Give the sequence a row, and as much of its path as the tree holds."""
        sequence.feed_last |= not self._shares_prefixes
        row = self.table.enter(sequence)
        namespace = sequence.namespace
        if self.table.rope_switch is not None:
            namespace = replace(namespace, is_long=bool(self.table.is_long(row)))
        self._tips[row] = self.tree.root(namespace if self._shares_prefixes else None)
        self.match_prefix(row)
        return row

    def close(self, sequence: Sequence) -> None:
        row, table = sequence.row, self.table
        self.publish(row)
        if self.hybrid is not None:
            self.hybrid.leave(row)
        tip = self._tips.pop(row)
        if table.fed[row] > tip.end:
            self.tree.free_loose(table.slots[row, tip.end : table.fed[row]])
        self.tree.release(tip)
        table.leave(sequence)

    def match_prefix(self, row: int) -> None:
        """Take cached slots for as many more of the row's tokens as the tree holds."""
        table = self.table
        while True:
            unfed = table.tokens[row, table.fed[row] : table.wanted[row]]
            tip, slots = self.tree.descend(self._tips[row], unfed)
            if not len(slots):
                return
            self._tips[row] = tip
            table.append_cached(row, slots)
            if tip.writer is None:
                return
            self.publish(tip.writer)

    def extend(self, row: int, count: int) -> None:
        """Give new slots to tokens that `match_prefix` did not find. They enter the tree at once,
        so a later sequence of the same step finds them there."""
        table, slots = self.table, self._reserve(count)
        new = row, slice(table.fed[row], table.fed[row] + count)
        table.slots[new] = slots
        table.fed[row] += count
        self._tips[row] = self.tree.attach(self._tips[row], table.tokens[new], slots)

    def extend_private(self, rows: Ids) -> tuple[Ids, Ids]:
        """Give each row one loose slot. Returns the positions and the slots."""
        positions, slots = self.table.fed[rows], self._reserve(len(rows))
        self.table.slots[rows, positions] = slots
        self.table.fed[rows] = positions + 1
        return positions, slots

    def try_private(self, row: int) -> None:
        if (tip := self._tips[row]).is_private:
            tip.writer, self.table.private[row] = row, True

    def attach_drawn(self, row: int) -> None:
        """Attach the slot that was planned before the row's token was known. If another sequence
        has added that token meanwhile, drop the slot and the step that was planned from it."""
        table, tip = self.table, self._tips[row]
        if table.private[row] or table.fed[row] == tip.end:
            return
        if table.tokens[row, tip.end : tip.end + 1].tobytes() not in tip.children:
            self.publish(row)
            self.try_private(row)
            return
        if self.hybrid is not None:
            self.hybrid.leave(row)
        self.tree.free_loose(table.slots[row, tip.end : table.fed[row]])
        table.fed[row], table.wanted[row], table.decoding[row] = tip.end, table.length[row], True
        table.epoch[row] += 1

    def publish(self, row: int) -> None:
        """Attach those of the row's loose slots whose tokens are known."""
        table, tip = self.table, self._tips[row]
        if tip.writer == row:
            tip.writer, table.private[row], table.inspect_at[row] = None, False, 0
        known = row, slice(tip.end, min(table.fed[row], table.length[row]))
        tokens = table.tokens[known]
        if len(tokens) and tokens[:1].tobytes() not in tip.children:
            self._tips[row] = self.tree.attach(tip, tokens, table.slots[known])

    def _reserve(self, count: int) -> Ids:
        slots = self.tree.reserve(count)
        self.cache.forget(slots)
        if self.hybrid is not None:
            self.hybrid.forget(slots)
        return slots
