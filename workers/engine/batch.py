"""All that the device is told of a step, and all that it answers: frozen, with no sequences.

A running sequence has a row in the runner's table of slots (a block table with blocks of one
token). The table stays on the device, so a step sends only what is new in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logprobe_workers.messages.jobs import Ids, Views
from logprobe_workers.messages.reports import Column, Scores

DeviceArray = Any  # a tensor, which the scheduler only passes on: it needs no torch

LAST_DRAWN = -1  # as a token: the one that its row drew last, which the host has not seen yet
NO_TOKEN = -1  # as a draw: the settings allow no token at all
NO_STATE = -1
# The start-up comparison begins with this token, so a sound engine can always run it.
PROBE_TOKEN = 0

SETTINGS = np.dtype(
    [
        *((name, np.float64) for name in ("temperature", "top_p", "min_p")),
        *((name, np.float64) for name in ("presence", "frequency", "repetition")),
        ("top_k", np.int64),
        ("temperature_last", np.int64),
        ("seed", np.uint64),
        ("sample", np.int64),
        ("prompt_length", np.int64),
        ("length", np.int64),  # tokens before the draw
    ]
)
SamplingArrays = NDArray[np.void]  # [draws], of SETTINGS


def spread(starts: Ids, counts: Ids) -> Ids:
    """The ranges of `counts[i]` numbers from `starts[i]` on, concatenated."""
    ends = counts.cumsum()
    numbers: Ids = np.arange(ends[-1] if len(ends) else 0) + (starts + counts - ends).repeat(counts)
    return numbers


@dataclass(frozen=True)
class Segment:
    """One sequence's part of a feed, spelled out: positions from `start` on are new."""

    slots: Ids  # [context + new]
    start: int

    @property
    def new_count(self) -> int:
        return len(self.slots) - self.start


@dataclass(frozen=True)
class StateMoves:
    """The recurrent states to load and to save. A segment may load what an earlier one saves."""

    sources: Ids  # [segments], the state before each, or none at a sequence's beginning
    saves: Ids  # [tokens], where to keep the state after each, if anywhere


@dataclass(frozen=True)
class Features:
    """What the vision tower gives the model in place of some tokens' embeddings."""

    places: Ids  # [image tokens], in `Feed.tokens`, rising
    # float32 [image tokens, 1 + depth, hidden], on the device. The first row replaces the token's
    # embedding, after any scaling of that. Row 1 + i is added to the output of layer i.
    values: DeviceArray


@dataclass(frozen=True)
class FeatureParts:
    """`Features` whose values still lie in the cache, in a part for each segment and image."""

    places: Ids
    values: tuple[DeviceArray, ...]


@dataclass(frozen=True)
class Feed:
    """The model input of a step. A segment's context may be new in another segment of it."""

    tokens: Ids  # [tokens], segment after segment
    slots: Ids  # [tokens]
    rows: Ids  # [segments]
    starts: Ids  # [segments], the first new position
    counts: Ids  # [segments]
    table_updates: Ids  # [3, cells]: row, position and slot of cached tokens that the table lacks
    states: StateMoves | None = None
    sliding: "Feed | None" = None  # the same, with the slots of the sliding-window pool
    is_long: NDArray[np.bool_] | None = None  # [segments], beyond the model's RoPE switch
    adapters: Ids | None = None  # [segments], their numbers; 0 is the base model
    features: Features | None = None
    rope_positions: Ids | None = None  # [3, tokens]: time, height and width, if not `positions`
    # [tokens], the last position that each one attends to, if any looks ahead. That position is in
    # its own segment. A sliding window still reaches back from the token's own position.
    last_visible: Ids | None = None

    @classmethod
    def of(cls, segments: Sequence[Segment], tokens: Ids) -> "Feed":
        """A feed for a table that holds nothing yet. Segment i takes row i."""
        rows, starts = np.arange(len(segments)), np.array([s.start for s in segments])
        cached = np.concatenate([s.slots[: s.start] for s in segments])
        updates = np.stack([rows.repeat(starts), spread(0 * starts, starts), cached])
        slots = np.concatenate([s.slots[s.start :] for s in segments])
        return cls(tokens, slots, rows, starts, np.array([s.new_count for s in segments]), updates)

    @cached_property
    def positions(self) -> Ids:
        return spread(self.starts, self.counts)

    @cached_property
    def token_rows(self) -> Ids:
        return self.rows.repeat(self.counts)


@dataclass(frozen=True)
class LogitAdjustment:
    """The logit biases and the token mask of one draw."""

    bias_ids: Ids
    biases: NDArray[np.float32]
    allowed: NDArray[np.uint8]  # a bit for each token, lowest first; empty allows all


@dataclass(frozen=True)
class HeadGroup:
    """Positions that need the same columns from the head. At each, the target is a prompt token, a
    token that the sampler draws, or else the argmax."""

    places: Ids  # in `Batch.head_slots`, rising
    views: Views | None = None  # None wants only `ids` and `logprobs`
    tokens: Ids | None = None  # either these...
    rows: Ids | None = None  # ...or the rows of the sequences that draw
    settings: SamplingArrays | None = None
    adjustments: tuple[LogitAdjustment | None, ...] = ()  # one for each place, or none at all
    extra_ids: Ids | None = None  # [places, ids], besides those of `views`; -1 pads


@dataclass(frozen=True)
class Batch:
    number: int
    feed: Feed | None
    head_slots: Ids  # distinct, and each is projected once
    width: int  # how many of the best tokens are wanted after each of them
    groups: tuple[HeadGroup, ...]
    routed_slots: Ids | None = None  # whose routed experts are wanted, for which no head runs
    head_adapters: Ids | None = None  # [head slots], their numbers, if any may have one
    features: FeatureParts | None = None  # which the worker joins for the feed


@dataclass(frozen=True)
class Outcome:
    """A batch's results. The arrays may be views of one buffer: whoever keeps rows copies them."""

    best: Scores  # `top_ids` and `top_logprobs` [head slots, width]
    groups: tuple[Scores, ...]
    routed_experts: Column | None = None  # [routed slots, layers, k]
