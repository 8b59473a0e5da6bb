"""Best-first search over all token sequences that spell one string.

Every spelling is either finished, or extends exactly one path of the frontier, whose probability
bounds all its extensions together. So the finished mass is a lower bound on the sum, and adding
the frontier's mass gives an upper one. Paths are never merged: the model's state depends on them.
"""

import heapq
import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from logprobe_workers.messages.jobs import Ids, Search
from logprobe_workers.messages.reports import Bounds, Column, Scores
from logprobe_workers.text.tokens.vocabulary import Vocabulary

_BATCH = 8
_CANONICAL_STRETCH = 32


class Node(NamedTuple):
    """A path of tokens. Its canonical beginning is only counted, so that nodes stay small."""

    cost: float  # minus its log mass, so that a heap gives the likeliest first
    trunk: int  # how many canonical tokens it begins with
    branch: tuple[int, ...]  # the tokens after them
    spelled: int  # bytes


@dataclass(frozen=True)
class Expansion:
    """Asks for the candidates' logprobs after each of some nodes that follow one another."""

    nodes: list[Node]
    tokens: Ids  # the last node's path, and one more token to stand in for the candidates
    candidates: tuple[int, ...]


class Lattice:
    def __init__(
        self,
        vocabulary: Vocabulary,
        canonical: Scores,
        ends_with_eos: bool,
        search: Search,
        room: int,
    ) -> None:
        """`canonical` scores the tokenizer's own spelling; `room` is what the window has left."""
        self._vocabulary = vocabulary
        self._search = search
        self._room = room
        self._canonical = canonical["ids"]
        ids = self._canonical.tolist()
        self._ending = tuple(ids[-1:]) if ends_with_eos else ()
        self._bytes = vocabulary.join(ids[: len(ids) - ends_with_eos])
        self._spelled = [0, *accumulate(len(vocabulary.pieces[token]) for token in ids)]
        self._masses = [0.0, *np.cumsum(canonical["logprobs"], dtype=np.float64).tolist()]
        self._lower: float = self._masses[-1]
        self._unexplored = -math.inf  # the mass of paths beyond the window or the budget
        self._frontier: list[Node] = []  # a heap
        self._candidates_at: dict[int, tuple[int, ...]] = {len(self._bytes): self._ending}
        self._canonical_probed = 0
        self._nodes = 0

    def next_expansions(self) -> list[Expansion]:
        """What to score next, once all earlier ones are done; empty when the search ends."""
        # The canonical path's own nodes come first, outside the budget.
        if depths := range(self._canonical_probed, len(self._canonical))[:_CANONICAL_STRETCH]:
            self._canonical_probed = depths.stop
            return [
                self._expansion([Node(-self._masses[d], d, (), self._spelled[d]) for d in depths])
            ]
        count = min(_BATCH, len(self._frontier), self._search.max_nodes - self._nodes)
        if self.bounds().converged:
            return []
        self._nodes += count
        return [self._expansion([heapq.heappop(self._frontier)]) for _ in range(count)]

    def expand(self, expansion: Expansion, logprobs: Column) -> None:
        """`logprobs` are [nodes, candidates]."""
        for node, row in zip(expansion.nodes, logprobs.tolist(), strict=True):
            logprob_of = dict(zip(expansion.candidates, row, strict=True))
            for token in self._candidates(node.spelled):
                if node.branch or token != self._canonical[node.trunk]:
                    self._add_child(node, token, logprob_of[token] - node.cost)
        reachable = self._search.max_nodes - self._nodes
        if len(self._frontier) > 2 * reachable:
            self._frontier.sort()  # a sorted list is a heap
            masses = [self._unexplored, *(-node.cost for node in self._frontier[reachable:])]
            self._unexplored = float(np.logaddexp.reduce(masses))
            del self._frontier[reachable:]

    def bounds(self) -> Bounds:
        masses = [self._lower, self._unexplored, *(-node.cost for node in self._frontier)]
        upper = max(self._lower, min(0.0, float(np.logaddexp.reduce(masses))))
        converged = upper == self._lower or upper - self._lower <= self._search.tolerance
        return Bounds(self._lower, upper, converged, self._nodes)

    def _add_child(self, node: Node, token: int, mass: float) -> None:
        size, spelled = len(self._bytes), node.spelled + len(self._vocabulary.pieces[token])
        if node.spelled == size or (spelled == size and not self._ending):
            self._lower = float(np.logaddexp(self._lower, mass))
        elif node.trunk + len(node.branch) + 1 >= self._room:
            self._unexplored = float(np.logaddexp(self._unexplored, mass))
        elif self._candidates(spelled):
            heapq.heappush(self._frontier, Node(-mass, node.trunk, (*node.branch, token), spelled))

    def _expansion(self, nodes: list[Node]) -> Expansion:
        candidates = tuple({token: None for n in nodes for token in self._candidates(n.spelled)})
        last = nodes[-1]
        tokens = np.concatenate([self._canonical[: last.trunk], [*last.branch, candidates[0]]])
        return Expansion(nodes, tokens, candidates)

    def _candidates(self, spelled: int) -> tuple[int, ...]:
        """The tokens that could follow this many bytes."""
        if spelled not in self._candidates_at:
            rest = self._bytes[spelled : spelled + self._vocabulary.longest_piece]
            table = self._vocabulary.ids_by_piece
            self._candidates_at[spelled] = tuple(
                token for end in range(1, len(rest) + 1) for token in table.get(rest[:end], ())
            )
        return self._candidates_at[spelled]
