"""The images of running sequences: their keys in the prefix tree, and their part of each step.

All images have the same placeholder id, so in the table of sequences, and thus in the tree, an
image's tokens are a negative number of its own. Only the feed has the placeholder again.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from logprobe_workers.engine.batch import LAST_DRAWN, FeatureParts, Feed
from logprobe_workers.engine.scheduling.feature_cache import CachedImage, FeatureCache
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.messages.images import PlacedImage
from logprobe_workers.messages.jobs import Ids

_MOST_KEYS = 1 << 16  # an image that has lost its key gets a new one, and is computed again


@dataclass(frozen=True)
class ImageRules:
    """How a model's layers treat an image's tokens."""

    attends_both_ways: bool = False
    # [3, tokens] for an image at position 0, if rotary positions have three axes.
    rope_positions: Callable[[PlacedImage], Ids] | None = None


class RunningImages:
    def __init__(
        self, table: SequenceTable, features: FeatureCache, rules: ImageRules, vocab_size: int
    ) -> None:
        self._table, self._features, self._rules = table, features, rules
        self._vocab_size = vocab_size
        self._keys: OrderedDict[str, int] = OrderedDict()  # by digest
        self._unused_keys = count(LAST_DRAWN - 1, -1)
        self._rows = 0  # how many have images
        # By row: where its last image ends, the rotary positions up to there, and what is added to
        # each later position.
        self._ends = np.zeros(len(table.length), np.int64)
        self._rope: dict[int, Ids] = {}
        self._shifts = np.zeros(len(table.length), np.int64)

    def enter(self, sequence: Sequence) -> None:
        """Put the keys of a sequence's images into its row."""
        row = sequence.row
        for placed in sequence.images:
            self._table.tokens[row, placed.positions] = self._key_of(placed.image.digest)
        self._rows += 1
        self._ends[row] = sequence.images[-1].stop
        if (positions_of := self._rules.rope_positions) is not None:
            rope, shift = np.tile(np.arange(self._ends[row]), (3, 1)), 0
            for placed in sequence.images:
                own = positions_of(placed) + placed.start + shift
                # Text goes on after the image's largest position.
                change = int(own.max()) + 1 - placed.stop - shift
                rope[:, placed.positions] = own
                rope[:, placed.stop :] += change
                shift += change
            self._rope[row], self._shifts[row] = rope, shift

    def leave(self, row: int) -> None:
        self._rows -= 1
        self._ends[row] = self._shifts[row] = 0
        self._rope.pop(row, None)
        self._features.want(row, None)

    def chunk_end(self, sequence: Sequence, start: int, end: int) -> int:
        """Where a chunk from `start` should end: before the first image whose features are
        missing, and at the end of an image that cannot be cut."""
        for placed in _overlapping(sequence, start, end):
            if self._features.get(_cached(sequence, placed)) is None:
                return max(start, placed.start)
            if self._rules.attends_both_ways:
                end = max(end, placed.stop)
        return end

    def uncut(self, sequence: Sequence, start: int, end: int) -> int:
        """The last position up to `end` at which a chunk from `start` may end."""
        if self._rules.attends_both_ways:
            for placed in _overlapping(sequence, start, end):
                if end < placed.stop:
                    return max(start, placed.start)
        return end

    def want_next(self, sequence: Sequence, position: int) -> None:
        """Ask for the features of the first image that has tokens from `position` on."""
        later = (_cached(sequence, x) for x in sequence.images if x.stop > position)
        self._features.want(sequence.row, next(later, None))

    def add_to_feed(self, feed: Feed) -> tuple[Feed, FeatureParts | None]:
        """Returns the feed as the model needs it, and the features that it reads."""
        if not self._rows:
            return feed, None
        tokens, visible, rope = feed.tokens.copy(), feed.positions.copy(), None
        if self._rules.rope_positions is not None and self._ends[feed.rows].any():
            rope = np.tile(feed.positions + self._shifts[feed.token_rows], (3, 1))
        firsts, places, parts = feed.counts.cumsum() - feed.counts, [], []
        for segment in np.flatnonzero(feed.starts < self._ends[feed.rows]).tolist():
            row, start, first = (int(x[segment]) for x in (feed.rows, feed.starts, firsts))
            sequence, end = self._table.sequences[row], start + int(feed.counts[segment])
            if rope is not None:
                own = self._rope[row][:, start:end]
                rope[:, first : first + own.shape[1]] = own
            for placed in _overlapping(sequence, start, end):
                inside = slice(*placed.positions.searchsorted([start, end]).tolist())
                features = self._features.get(_cached(sequence, placed))
                assert features is not None
                places.append(at := placed.positions[inside] + first - start)
                parts.append(features[inside])
                ids = sequence.tokens[placed.positions[inside]]
                tokens[at] = np.where(ids < self._vocab_size, ids, 0)  # some have no embedding
                visible[at] = placed.stop - 1
        looks_ahead = bool(parts) and self._rules.attends_both_ways
        last_visible = visible if looks_ahead else None
        feed = replace(feed, tokens=tokens, rope_positions=rope, last_visible=last_visible)
        # A chunk may hold only the tokens between two tiles.
        has_features = any(map(len, places))
        return feed, FeatureParts(np.concatenate(places), tuple(parts)) if has_features else None

    def _key_of(self, digest: str) -> int:
        self._keys[digest] = key = self._keys.pop(digest, None) or next(self._unused_keys)
        if len(self._keys) > _MOST_KEYS:
            self._keys.popitem(last=False)
        return key


def _overlapping(sequence: Sequence, start: int, end: int) -> list[PlacedImage]:
    return [x for x in sequence.images if max(start, x.start) < min(end, x.stop)]


def _cached(sequence: Sequence, placed: PlacedImage) -> CachedImage:
    return CachedImage(sequence.namespace.salt, placed.image, len(placed.positions))
