"""The sizes of step that are captured as CUDA graphs, and feeds to record and check them with.

Sizes count tokens, not sequences, so short scoring steps and mixed steps replay too.
"""

from bisect import bisect_left

import numpy as np

from logprobe_workers.engine.batch import Feed, Segment

BUCKETS = (4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)


def bucket_for(tokens: int) -> int | None:
    place = bisect_left(BUCKETS, tokens)
    return BUCKETS[place] if place < len(BUCKETS) else None


def buckets_within(capacity: int) -> tuple[int, ...]:
    """The buckets for a pool of this size; largest first, so the others fit in its memory."""
    return BUCKETS[: bisect_left(BUCKETS, capacity) + 1][::-1]


def sample_feed(tokens: int, longest: int, rows: int, vocab_size: int, seed: int) -> Feed:
    """A dummy feed: new sequences of up to `longest` tokens, in the first slots."""
    random, tokens = np.random.default_rng(seed), min(tokens, longest * rows)
    parts = np.split(random.permutation(tokens), range(longest, tokens, longest))
    ids = random.integers(min(vocab_size, 2000), size=tokens)
    return Feed.of([Segment(slots, 0) for slots in parts], ids)
