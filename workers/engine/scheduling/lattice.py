"""Best-first search over all token sequences that spell one string.

Every spelling is either finished, or extends exactly one path of the frontier, whose probability
bounds all its extensions together. So the finished mass is a lower bound on the sum, and adding
the frontier's mass gives an upper one. Paths are never merged: the model's state depends on them.
"""

import heapq
import math

import numpy as np

from workers.messages.jobs import Search
from workers.messages.reports import Bounds, Column, Scores
from workers.text.vocabulary import Vocabulary

Path = tuple[int, ...]
_BATCH = 8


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
        self._canonical: Path = tuple(canonical["ids"].tolist())
        self._ending = self._canonical[-1:] if ends_with_eos else ()
        self._bytes = vocabulary.join(self._canonical[: len(self._canonical) - ends_with_eos])
        self._masses = [0.0, *np.cumsum(canonical["logprobs"], dtype=np.float64).tolist()]
        self._lower: float = self._masses[-1]
        self._unexplored = -math.inf  # the mass of paths beyond the window or the budget
        self._frontier: list[tuple[float, Path]] = []  # a heap of (-log mass, path)
        self._in_flight: dict[Path, tuple[float, Path]] = {}  # path -> log mass, candidates
        self._canonical_expanded = 0
        self._nodes = 0

    @property
    def is_open(self) -> bool:
        return bool(self._in_flight)

    def next_batch(self) -> list[tuple[Path, Path]]:
        """Paths to read next, each with the tokens that could follow it."""
        if self._in_flight:
            return []
        batch: list[tuple[float, Path]] = []
        if self._canonical_expanded < len(self._canonical):
            # The canonical path's own nodes come first, outside the budget.
            depths = range(self._canonical_expanded, len(self._canonical))[: 4 * _BATCH]
            batch = [(self._masses[depth], self._canonical[:depth]) for depth in depths]
            self._canonical_expanded += len(depths)
        elif not self.bounds().converged:
            for _ in range(min(_BATCH, len(self._frontier), self._search.max_nodes - self._nodes)):
                negative_mass, path = heapq.heappop(self._frontier)
                batch.append((-negative_mass, path))
            self._nodes += len(batch)
        self._in_flight = {path: (mass, self._candidates(path)) for mass, path in batch}
        return [(path, candidates) for path, (_, candidates) in self._in_flight.items()]

    def expand(self, path: Path, logprobs: Column) -> None:
        mass, candidates = self._in_flight.pop(path)
        spelled = len(self._vocabulary.join(path))
        for token, logprob in zip(candidates, logprobs.tolist(), strict=True):
            child, child_mass = (*path, token), mass + logprob
            if child == self._canonical[: len(child)]:
                continue
            ends = spelled + len(self._vocabulary.pieces[token]) == len(self._bytes)
            if spelled == len(self._bytes) or (ends and not self._ending):
                self._lower = float(np.logaddexp(self._lower, child_mass))
            elif len(child) >= self._room:
                self._unexplored = float(np.logaddexp(self._unexplored, child_mass))
            elif self._candidates(child):
                heapq.heappush(self._frontier, (-child_mass, child))
        reachable = self._search.max_nodes - self._nodes
        if len(self._frontier) > 2 * reachable:
            self._frontier.sort()  # a sorted list is a heap
            masses = [self._unexplored, *(-mass for mass, _ in self._frontier[reachable:])]
            self._unexplored = float(np.logaddexp.reduce(masses))
            del self._frontier[reachable:]

    def bounds(self) -> Bounds:
        masses = [self._lower, self._unexplored, *(-mass for mass, _ in self._frontier)]
        upper = max(self._lower, min(0.0, float(np.logaddexp.reduce(masses))))
        converged = upper == self._lower or upper - self._lower <= self._search.tolerance
        return Bounds(self._lower, upper, converged, self._nodes)

    def _candidates(self, path: Path) -> Path:
        start = len(self._vocabulary.join(path))
        if start == len(self._bytes):
            return self._ending
        rest = self._bytes[start : start + self._vocabulary.longest_piece]
        table = self._vocabulary.ids_by_piece
        return tuple(
            token for end in range(1, len(rest) + 1) for token in table.get(rest[:end], ())
        )
