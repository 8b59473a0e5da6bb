"""Chooses the replica for a job: the one that has its prefix, unless that one is overloaded.

Replicas are not asked. An ingress remembers what it and its peers sent where, as hashes of
prefixes at a few lengths, and how much of its own work is unfinished.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from logprobe_workers.messages.jobs import Ids
from serve_app.dispatch.partitioning import SMALLEST_PART, Part

_SAMPLED_PROMPTS = 16
_SHORTEST_PREFIX = 16
# A smaller share of the prompt, such as a chat template's opening, is cheap to have everywhere.
_WORTH_FOLLOWING = 0.25

Placement = tuple[str, dict[bytes, int]]  # a replica, and the prefixes that it was sent


@dataclass
class _Replica:
    prefixes: OrderedDict[bytes, int] = field(default_factory=OrderedDict)  # least recent first
    remembered: int = 0  # tokens that `prefixes` stand for
    load: int = 0  # tokens of unfinished work


class Placer:
    def __init__(self, slots: int, announce: Callable[[Placement], None] | None = None) -> None:
        self.announce = announce
        self.lock = threading.Lock()  # by default Serve runs its routers on another thread
        self._slots = slots
        self._replicas: dict[str, _Replica] = {}

    def hint(
        self, part: Part, prompts: Sequence[Ids], salt: str, avoid: Collection[str] = ()
    ) -> "RoutingHint":
        step = -(-len(part.places) // _SAMPLED_PROMPTS)
        sampled = (prompts[place] for place in part.places[::step])
        prefixes = dict(pair for prompt in sampled for pair in _prefixes(prompt, salt))
        return RoutingHint(self, part, prefixes, avoid)

    def replicas(self, names: Sequence[str]) -> dict[str, _Replica]:
        """Returns these replicas' records, and forgets those of replicas that have left."""
        self._replicas = {name: self._replicas.get(name) or _Replica() for name in names}
        return self._replicas

    def learn(self, placements: list[Placement]) -> None:
        """Records the placements that another ingress replica has announced."""
        with self.lock:
            for name, prefixes in placements:
                self.remember(self._replicas.setdefault(name, _Replica()), prefixes)

    def remember(self, replica: _Replica, prefixes: dict[bytes, int]) -> None:
        # Longest first, so that a prefix outlives its continuations, as in the engine's tree.
        for prefix, tokens in reversed(prefixes.items()):
            replica.remembered += tokens - replica.prefixes.pop(prefix, 0)
            replica.prefixes[prefix] = tokens
        while replica.remembered > self._slots:
            replica.remembered -= replica.prefixes.popitem(last=False)[1]


class RoutingHint:
    """Travels with one call as far as the router, and holds its share of a replica's load."""

    def __init__(
        self, placer: Placer, part: Part, prefixes: dict[bytes, int], avoid: Collection[str]
    ) -> None:
        self.replica = ""
        self._placer = placer
        self._part = part
        self._prefixes = prefixes
        self._avoid = avoid
        self._tokens = max(sum(prefixes.values()), 1)
        self._known: dict[str, _Replica] = {}
        self._reservation: tuple[_Replica, int] | None = None
        self._is_closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # pickled as None, since only the local router needs it

    def choose(self, names: Sequence[str]) -> str:
        """Picks a replica, and reserves the load before it accepts, as more calls may come."""
        with self._placer.lock:
            self._release()
            self._known = replicas = self._placer.replicas(names)
            names = [name for name in names if name not in self._avoid] or names
            cached = {name: self._cached(replicas[name]) for name in names}
            idlest = min(names, key=lambda name: (replicas[name].load, replicas[name].remembered))
            warmest = min(names, key=lambda name: (-cached[name], replicas[name].load))
            saved = cached[warmest] - cached[idlest]
            is_overloaded = replicas[warmest].load - replicas[idlest].load >= max(
                SMALLEST_PART, 2 * saved
            )
            stays = saved >= _WORTH_FOLLOWING * self._tokens and not is_overloaded
            self._reserve(warmest if stays else idlest)
            return self.replica

    def accepted_by(self, name: str) -> None:
        with self._placer.lock:
            if name != self.replica and name in self._known:
                self._release()
                self._reserve(name)

    def close(self) -> None:
        with self._placer.lock:
            self._release()
            self._is_closed = True

    def _reserve(self, name: str) -> None:
        self.replica, replica = name, self._known[name]
        if not self._is_closed:
            missing = 1 - self._cached(replica) / self._tokens
            work = 1 + round(self._part.shareable * missing) + self._part.unshared
            replica.load += work
            self._placer.remember(replica, self._prefixes)
            self._reservation = replica, work
            if self._prefixes and self._placer.announce is not None:
                self._placer.announce((name, self._prefixes))

    def _release(self) -> None:
        if self._reservation is not None:
            replica, work = self._reservation
            replica.load -= work
            self._reservation = None

    def _cached(self, replica: _Replica) -> int:
        return sum(size for prefix, size in self._prefixes.items() if prefix in replica.prefixes)


def _prefixes(prompt: Ids, salt: str) -> Iterator[tuple[bytes, int]]:
    """(hash, tokens since the last) at lengths that grow by a quarter, so that they are few."""
    chain, start, stop = hashlib.sha256(salt.encode()), 0, _SHORTEST_PREFIX
    while stop <= len(prompt):
        chain.update(prompt[start:stop].tobytes())
        yield chain.digest()[:8], stop - start
        start, stop = stop, stop + max(_SHORTEST_PREFIX, stop // 4)
