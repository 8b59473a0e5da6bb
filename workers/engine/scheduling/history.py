"""What some layers need of a sequence's past, beyond its slots.

It is only ever a cache. Where it is missing, the sequence's own tokens are fed again, into the
slots that they have, from the last position at which it is there.
"""

from typing import Protocol

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.messages.reports import Column


class History(Protocol):
    @property
    def is_crowded(self) -> bool:
        """Whether the running sequences need more than there is, so that one must pause."""

    def resume(self, row: int) -> int:
        """The last position, up to the row's first without a slot, from which it can be fed."""

    def fit(self, sequence: Sequence, start: int, end: int) -> int:
        """How far towards `end` this step has room to feed it."""

    def record(self, sequence: Sequence, start: int, end: int) -> None:
        """This step feeds what `fit` allowed. All of it has slots by now."""

    def can_decode(self, rows: Ids) -> Column:
        """Which of these private rows can be fed their next token at once."""

    def decode(self, rows: Ids, positions: Ids, slots: Ids) -> None:
        """This step feeds them. It comes before the step's other work."""

    def describe(self, feed: Feed) -> Feed:
        """Add what the runner must know."""

    def describe_probe(self, feed: Feed) -> Feed:
        """The same for one token that belongs to nobody, and of which nothing is kept."""

    def leave(self, row: int) -> None:
        """The row's path has ended, or changed."""

    def forget(self, slots: Ids) -> None:
        """These slots go to other tokens."""

    def discard(self, step: int) -> None:
        """Forget what was written from this step on, which failed."""
