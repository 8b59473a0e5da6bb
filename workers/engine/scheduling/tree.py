"""The prefix tree: one node, and so one slot, per distinct (prefix, token).

Invariants: free slots plus nodes equal capacity; whoever pins a node pins all its ancestors; and
a node is always less recently used than its parent, so eviction in LRU order takes leaves.
"""

from collections.abc import Hashable

import numpy as np

from workers.messages.jobs import Ids

Parent = int | tuple[Hashable]  # a slot, or (salt,) for the root of that salt's tree
_EVICTION_CANDIDATES = 1 << 16


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pinned = 0
        self._slots: dict[tuple[Parent, int], int] = {}
        self._edges: list[tuple[Parent, int]] = []  # by slot; grows as slots are first used
        self._freed: list[int] = []
        self._pins = np.zeros(capacity, np.int32)
        self._last_used = np.zeros(capacity, np.int64)  # 0 for a free slot
        self._clock = 0
        self._oldest: list[tuple[int, int]] = []  # (slot, last use), the oldest last

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def free(self) -> int:
        return len(self._freed) + self.capacity - len(self._edges)

    @property
    def available(self) -> int:
        """Slots that an insert can get, by eviction if need be."""
        return self.capacity - self.pinned

    def match(self, parent: Parent, tokens: Ids) -> list[int]:
        """The slots of as many of `tokens` as the tree holds below `parent`."""
        slots = []
        for token in tokens.data:  # a memoryview yields plain ints, and only as they are needed
            slot = self._slots.get((parent, token))
            if slot is None:
                break
            slots.append(slot)
            parent = slot
        return slots

    def insert(self, parent: Parent, tokens: Ids) -> list[int]:
        """Add a new branch below the pinned `parent`, and pin it."""
        slots = []
        for token in tokens.data:
            edge = (parent, token)
            if self._freed or len(self._edges) == self.capacity:
                slot = self._freed.pop() if self._freed else self._evict()
                self._edges[slot] = edge
            else:
                slot = len(self._edges)
                self._edges.append(edge)
            self._slots[edge] = parent = slot
            self._pins[slot] = 1
            slots.append(slot)
        self.pinned += len(slots)
        return slots

    def pin(self, path: Ids) -> None:
        pins = self._pins[path]
        self.pinned += len(pins) - int(np.count_nonzero(pins))
        self._pins[path] = pins + 1

    def release(self, path: Ids) -> None:
        """Unpin a whole path from the root, which counts as its latest use."""
        pins = self._pins[path] - 1
        self._pins[path] = pins
        self.pinned -= len(pins) - int(np.count_nonzero(pins))
        self._last_used[path] = self._clock + np.arange(len(path), 0, -1)
        self._clock += len(path)

    def remove(self, slots: list[int]) -> None:
        """Undo inserts whose values were never computed. Nothing may pin them."""
        for slot in slots:
            del self._slots[self._edges[slot]]
        self._last_used[slots] = 0
        self._freed += slots

    def _evict(self) -> int:
        while True:
            if not self._oldest:
                self._list_oldest()
            slot, last_used = self._oldest.pop()
            if self._last_used[slot] == last_used and not self._pins[slot]:
                del self._slots[self._edges[slot]]
                self._last_used[slot] = 0
                return slot

    def _list_oldest(self) -> None:
        """One scan serves many evictions; an entry that was used meanwhile is skipped then."""
        slots = np.flatnonzero((self._pins == 0) & (self._last_used > 0))
        if not len(slots):
            raise RuntimeError("every slot is pinned")
        slots = slots[np.argsort(self._last_used[slots])[:_EVICTION_CANDIDATES]][::-1]
        self._oldest = list(zip(slots.tolist(), self._last_used[slots].tolist(), strict=True))
