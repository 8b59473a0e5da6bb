"""The second cache of a hybrid model: a sliding-window pool, or a pool of recurrent states.

Its entries can be evicted while the prefix tree still holds their tokens. Those tokens are then
recomputed, into the slots that they have, from the last position that this cache can resume at.
"""

from typing import Protocol

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.messages.reports import Column


class HybridCache(Protocol):
    @property
    def lacks_room(self) -> bool:
        """Whether the running sequences need more than there is, so that one is preempted."""

    def resume(self, row: int) -> int:
        """The last position, up to the row's first without a slot, from which it can be fed."""

    def make_room_for(self, sequence: Sequence, start: int, end: int) -> int:
        """Evict what may go. Returns how far towards `end` this step can then feed it."""

    def allocate(self, sequence: Sequence, start: int, end: int) -> None:
        """Allocate for the tokens that `make_room_for` allowed. All of them have slots by now."""

    def can_decode(self, rows: Ids) -> Column:
        """Which of these rows with tails can be fed their next token at once."""

    def decode(self, rows: Ids, positions: Ids, slots: Ids) -> None:
        """Allocate for these decoding rows. It is called before the step's prefill."""

    def add_to_feed(self, feed: Feed) -> Feed:
        """Add this cache's part of the step to the feed."""

    def add_to_dummy(self, feed: Feed) -> Feed:
        """The same for one token that belongs to nobody, and of which nothing is kept."""

    def leave(self, row: int) -> None:
        """Release what the row holds, since its path has ended or changed."""

    def forget(self, slots: Ids) -> None:
        """Drop the entries of these slots, which go to other tokens."""

    def discard(self, step: int) -> None:
        """Drop what this step, which failed, and later ones wrote."""
