"""Allocates the slots of running sequences, and keeps each one's path in the prefix tree.

A decoding sequence whose end nobody shares has a *tail*: its newest tokens take slots that are
detached from the tree, which is done for many rows at once and before the tokens are known. The
tail is inserted as one node when the sequence stops running, or when another reaches its start.
"""

from dataclasses import replace

from logprobe_workers.engine.scheduling.hybrid_cache import HybridCache
from logprobe_workers.engine.scheduling.images import RunningImages
from logprobe_workers.engine.scheduling.score_cache import ScoreCache
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.engine.scheduling.tree import Node, PrefixTree
from logprobe_workers.messages.jobs import Ids


class KVManager:
    def __init__(
        self,
        tree: PrefixTree,
        cache: ScoreCache,
        table: SequenceTable,
        images: RunningImages,
        shares_prefixes: bool,
        hybrid: HybridCache | None = None,
    ) -> None:
        self.tree, self.cache, self.table, self.hybrid = tree, cache, table, hybrid
        self.images, self._shares_prefixes = images, shares_prefixes
        self._tips: dict[int, Node] = {}  # by row

    def open(self, sequence: Sequence) -> None:
        """Give the sequence a row, and as much of its path as the tree holds."""
        sequence.feed_last |= not self._shares_prefixes
        row = self.table.enter(sequence)
        if sequence.images:
            self.images.enter(sequence)
        namespace = sequence.namespace
        if self.table.rope_switch is not None:
            namespace = replace(namespace, is_long=bool(self.table.is_long(row)))
        self._tips[row] = self.tree.root(namespace if self._shares_prefixes else None)
        self.match_prefix(row)

    def close(self, sequence: Sequence) -> None:
        row, table = sequence.row, self.table
        self.insert_tail(row)
        if self.hybrid is not None:
            self.hybrid.leave(row)
        tip = self._tips.pop(row)
        if table.allocated[row] > tip.end:
            self.tree.free_detached(table.slots[row, tip.end : table.allocated[row]])
        self.tree.release(tip)
        if sequence.images:
            self.images.leave(row)
        table.leave(sequence)

    def match_prefix(self, row: int) -> None:
        """Take cached slots for as many more of the row's tokens as the tree holds."""
        table = self.table
        while True:
            unfed = table.tokens[row, table.allocated[row] : table.needed[row]]
            tip, slots = self.tree.descend(self._tips[row], unfed)
            if not len(slots):
                return
            self._tips[row] = tip
            table.append_cached(row, slots)
            if tip.tail_row is None:
                return
            self.insert_tail(tip.tail_row)

    def extend(self, row: int, count: int) -> None:
        """Give new slots to tokens that `match_prefix` did not find. They enter the tree at once,
        so a later sequence of the same step finds them there."""
        table, slots = self.table, self._reserve(count)
        new = row, slice(table.allocated[row], table.allocated[row] + count)
        table.slots[new] = slots
        table.allocated[row] += count
        self._tips[row] = self.tree.attach(self._tips[row], table.tokens[new], slots)

    def extend_tails(self, rows: Ids) -> tuple[Ids, Ids]:
        """Give each row one detached slot. Returns the positions and the slots."""
        positions, slots = self.table.allocated[rows], self._reserve(len(rows))
        self.table.slots[rows, positions] = slots
        self.table.allocated[rows] = positions + 1
        return positions, slots

    def try_tail(self, row: int) -> None:
        if (tip := self._tips[row]).is_exclusive_leaf:
            tip.tail_row, self.table.has_tail[row] = row, True

    def attach_drawn(self, row: int) -> None:
        """Attach the slot that was planned before the row's token was known. If another sequence
        has added that token meanwhile, drop the slot and the step that was planned from it."""
        table, tip = self.table, self._tips[row]
        if table.has_tail[row] or table.allocated[row] == tip.end:
            return
        if table.tokens[row, tip.end : tip.end + 1].tobytes() not in tip.children:
            self.insert_tail(row)
            self.try_tail(row)
            return
        if self.hybrid is not None:
            self.hybrid.leave(row)
        self.tree.free_detached(table.slots[row, tip.end : table.allocated[row]])
        table.allocated[row], table.needed[row], table.decoding[row] = (
            tip.end,
            table.length[row],
            True,
        )
        table.epoch[row] += 1

    def insert_tail(self, row: int) -> None:
        """Insert the row's tail into the tree, as far as its tokens are known."""
        table, tip = self.table, self._tips[row]
        if tip.tail_row == row:
            tip.tail_row, table.has_tail[row], table.next_check_at[row] = None, False, 0
        known = row, slice(tip.end, min(table.allocated[row], table.length[row]))
        tokens = table.tokens[known]
        if len(tokens) and tokens[:1].tobytes() not in tip.children:
            self._tips[row] = self.tree.attach(tip, tokens, table.slots[known])

    def _reserve(self, count: int) -> Ids:
        slots = self.tree.reserve(count)
        self.cache.forget(slots)
        if self.hybrid is not None:
            self.hybrid.forget(slots)
        return slots
