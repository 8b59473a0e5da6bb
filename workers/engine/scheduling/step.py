"""What one engine step does: tokens for the backbone, and positions for the head."""

from dataclasses import dataclass, field

from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.tasks import Task
from workers.messages.jobs import Ids
from workers.messages.reports import Scores


@dataclass(frozen=True)
class Segment:
    """New tokens with their context: positions from `start` on are computed in this step."""

    tokens: Ids  # [context + new]
    slots: Ids  # [context + new]
    start: int

    @property
    def new_count(self) -> int:
        return len(self.slots) - self.start


@dataclass(frozen=True)
class Reading:
    """Given tokens to score, from position `start`."""

    sequence: Sequence
    start: int
    cached: Scores | None  # a row for every position, or None if the cache cannot help
    missing: Ids  # positions that need the head


@dataclass
class Step:
    segments: list[Segment] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    draws: list[Sequence] = field(default_factory=list)
    cached_draws: list[tuple[Sequence, Scores]] = field(default_factory=list)
    advanced: dict[Sequence, Task] = field(default_factory=dict)
    complete: set[Sequence] = field(default_factory=set)  # nothing more to plan for these
    inserted: list[int] = field(default_factory=list)
    computed: list[tuple[Sequence, int]] = field(default_factory=list)  # given tokens inserted
