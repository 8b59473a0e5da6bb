"""The prefix cache: a radix tree with one slot per distinct (prefix, token), and LRU eviction.

A *node* holds tokens without a branch. A sequence's *tip* is the last node of its path.
Invariants: a slot is free, in one node, or detached (reserved and not yet attached). A node is
pinned while it is someone's tip or a child of it is pinned. So a node is unpinned after its
children, and the node that has been unpinned longest is always a leaf.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from logprobe_workers.messages.jobs import Ids
from logprobe_workers.messages.namespace import Namespace

_NO_SLOTS = np.empty(0, np.int64)
_TOKEN_BYTES = 8


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    tokens: bytes  # of int64, since bytes compare faster than arrays
    slots: Ids
    end: int  # the length of the path up to its last token
    pins: int = 0  # its reference count
    children: dict[bytes, "Node"] = field(default_factory=dict)  # by their first token
    namespace: Namespace | None = None  # of a root that others can find
    tail_row: int | None = None  # the row whose detached slots continue it

    @property
    def is_exclusive_leaf(self) -> bool:
        """Whether nothing follows it, and only one sequence holds it."""
        return self.pins == 1 and not self.children and self.parent is not None


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self.pinned = 0  # detached slots too
        self.step = 0  # that is being planned
        # The step that computes each slot. The last entry stands for "no slot".
        self.computed_in = np.zeros(capacity + 1, np.int64)
        self._free = np.arange(capacity)[::-1].copy()  # a stack
        self._roots: dict[Namespace | None, Node] = {}
        self._unpinned: OrderedDict[Node, None] = OrderedDict()  # least recently used first
        self._unconfirmed: dict[Node, int] = {}  # with the latest step that they may wait for

    def __len__(self) -> int:
        return self.capacity - self.free

    @property
    def available(self) -> int:
        """Slots that can be reserved, by eviction if need be."""
        return self.capacity - self.pinned

    def root(self, namespace: Namespace | None) -> Node:
        """Pin and return a namespace's root. Without a namespace it is a new, unshared one."""
        root = self._roots.get(namespace) or Node(None, b"", _NO_SLOTS, 0, namespace=namespace)
        if namespace is not None:
            self._roots[namespace] = root
        root.pins += 1
        return root

    def descend(self, tip: Node, tokens: Ids) -> tuple[Node, Ids]:
        """Match a prefix of `tokens` below `tip`. Returns the new, pinned tip and the slots."""
        if tokens[:1].tobytes() not in tip.children:
            return tip, _NO_SLOTS
        wanted, at, node, slots = tokens.tobytes(), 0, tip, []
        while (child := node.children.get(wanted[at : at + _TOKEN_BYTES])) is not None:
            if not wanted.startswith(child.tokens, at):
                rest = tokens[at // _TOKEN_BYTES :][: len(child.slots)]
                differs = np.frombuffer(child.tokens, np.int64, len(rest)) != rest
                child = self._split(child, int(differs.argmax()) if differs.any() else len(rest))
            node = child
            at += len(node.tokens)
            slots.append(node.slots)
        self._pin(node)
        self.release(tip)
        return node, np.concatenate(slots)

    def reserve(self, count: int) -> Ids:
        """Allocate detached slots for this step to compute, evicting if need be."""
        while self.free < count:
            if not self._unpinned:
                raise RuntimeError("every slot is pinned")
            oldest = next(iter(self._unpinned))
            self._trim(oldest, max(0, len(oldest.slots) - (count - self.free)))
        self.free -= count
        self.pinned += count
        slots = self._free[self.free : self.free + count][::-1].copy()
        self.computed_in[slots] = self.step
        return slots

    def attach(self, tip: Node, tokens: Ids, slots: Ids) -> Node:
        """Put detached slots below `tip`, where their first token is new. The pin moves along."""
        key = tokens.tobytes()
        if tip.is_exclusive_leaf:
            tip.tokens += key
            tip.slots = np.concatenate([tip.slots, slots])
            tip.end += len(slots)
        else:  # the new node's pin on its parent takes the place of the caller's
            child = Node(tip, key, slots.copy(), tip.end + len(slots), pins=1)
            tip.children[key[:_TOKEN_BYTES]] = child
            tip = child
        self._unconfirmed[tip] = self.step
        return tip

    def free_detached(self, slots: Ids) -> None:
        self.pinned -= len(slots)
        self._set_free(slots)

    def release(self, node: Node) -> None:
        """Take a pin away, which counts as the path's latest use."""
        node.pins -= 1
        while not node.pins and node.parent is not None:
            self.pinned -= len(node.slots)
            self._unpinned[node] = None
            node = node.parent
            node.pins -= 1
        self._drop_if_bare(node)

    def confirm(self, step: int) -> None:
        """Note that all steps up to this one have succeeded."""
        if self._unconfirmed:
            self._unconfirmed = {node: at for node, at in self._unconfirmed.items() if at > step}

    def discard(self, step: int) -> None:
        """Free the slots of this step, which failed, and of later ones. Nothing may pin them."""
        for node in list(self._unconfirmed):
            self._trim(node, int(np.count_nonzero(self.computed_in[node.slots] < step)))
        self._unconfirmed.clear()

    def clear(self) -> None:
        """Evict all that is not pinned."""
        while self._unpinned:
            self._trim(next(iter(self._unpinned)), 0)

    def _pin(self, node: Node) -> None:
        node.pins += 1
        while node.pins == 1 and node.parent is not None:
            self.pinned += len(node.slots)
            self._unpinned.pop(node, None)
            node = node.parent
            node.pins += 1

    def _split(self, lower: Node, count: int) -> Node:
        """Returns the first `count` tokens as a new node, which the caller must pin."""
        assert lower.parent is not None
        cut, end = count * _TOKEN_BYTES, lower.end - len(lower.slots) + count
        # Copies, since a view would keep all of a long node alive.
        upper = Node(lower.parent, lower.tokens[:cut], lower.slots[:count].copy(), end)
        upper.pins = int(lower.pins > 0)
        lower.parent.children[upper.tokens[:_TOKEN_BYTES]] = upper
        lower.parent = upper
        lower.tokens, lower.slots = lower.tokens[cut:], lower.slots[count:].copy()
        upper.children[lower.tokens[:_TOKEN_BYTES]] = lower
        if lower in self._unconfirmed:
            self._unconfirmed[upper] = self._unconfirmed[lower]
        return upper

    def _trim(self, node: Node, kept: int) -> None:
        assert node.parent is not None
        self._set_free(node.slots[kept:])
        if kept:
            node.end -= len(node.slots) - kept
            node.tokens, node.slots = node.tokens[: kept * _TOKEN_BYTES], node.slots[:kept].copy()
            return
        del node.parent.children[node.tokens[:_TOKEN_BYTES]]
        del self._unpinned[node]
        self._unconfirmed.pop(node, None)
        self._drop_if_bare(node.parent)

    def _set_free(self, slots: Ids) -> None:
        self._free[self.free : self.free + len(slots)] = slots[::-1]
        self.free += len(slots)

    def _drop_if_bare(self, node: Node) -> None:
        if node.namespace is not None and not (node.pins or node.children):
            del self._roots[node.namespace]
