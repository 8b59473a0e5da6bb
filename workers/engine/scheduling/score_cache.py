"""Raw scores kept with the tree's slots, so that a repeated echo needs not even the head.

The best alternatives belong to the slot they follow; a token's own logprob belongs to its slot.
"""

import numpy as np
from numpy.typing import NDArray

from workers.messages.jobs import Ids, Views
from workers.messages.reports import Scores

CACHED_ALTERNATIVES = 20
BYTES_PER_SLOT = CACHED_ALTERNATIVES * 8 + 6


def is_cacheable(views: Views) -> bool:
    """Whether the views need nothing but a token's logprob and a few best alternatives."""
    return views.top_k <= CACHED_ALTERNATIVES and not (
        views.ranks
        or views.entropy
        or views.post_sampling
        or views.nucleus_p is not None
        or views.watched
        or views.named
    )


class ScoreCache:
    def __init__(self, capacity: int) -> None:
        self._top_ids = np.zeros((capacity, CACHED_ALTERNATIVES), np.int32)
        self._top_logprobs = np.zeros((capacity, CACHED_ALTERNATIVES), np.float32)
        self._top_count = np.zeros(capacity, np.int8)
        self._logprobs = np.zeros(capacity, np.float32)
        self._has_logprob = np.zeros(capacity, np.bool_)

    def forget(self, slots: list[int]) -> None:
        self._top_count[slots] = 0
        self._has_logprob[slots] = False

    def best_token(self, slot: int, top_k: int) -> int | None:
        """The likeliest token after `slot`, if it is known along with `top_k` alternatives."""
        return int(self._top_ids[slot, 0]) if self._top_count[slot] >= max(top_k, 1) else None

    def missing(self, parents: Ids, slots: Ids, tokens: Ids, top_k: int) -> NDArray[np.bool_]:
        """Which tokens need the head. `slots` are their own, which the last one may lack."""
        known = np.zeros(len(tokens), np.bool_)
        known[: len(slots)] = self._has_logprob[slots]
        known |= self._twins(parents, tokens).any(axis=1)
        return ~(known & (self._top_count[parents] >= top_k))

    def read(self, parents: Ids, slots: Ids, tokens: Ids, top_k: int) -> Scores:
        """Scores for the tokens; rows that are `missing` hold no meaningful values."""
        logprobs = np.zeros(len(tokens), np.float32)
        logprobs[: len(slots)] = self._logprobs[slots]
        # Two head runs differ by float noise, but a token must equal its twin exactly.
        rows, columns = np.nonzero(self._twins(parents, tokens))
        logprobs[rows] = self._top_logprobs[parents[rows], columns]
        return Scores(
            {
                "ids": tokens.copy(),
                "logprobs": logprobs,
                "top_ids": self._top_ids[parents, :top_k],
                "top_logprobs": self._top_logprobs[parents, :top_k],
            }
        )

    def store_best(self, slots: Ids, best: Scores) -> None:
        count = best["top_ids"].shape[1]
        wider = self._top_count[slots] < count
        self._top_ids[slots[wider], :count] = best["top_ids"][wider]
        self._top_logprobs[slots[wider], :count] = best["top_logprobs"][wider]
        self._top_count[slots[wider]] = count

    def store_logprobs(self, slots: Ids, logprobs: NDArray[np.float32]) -> None:
        self._logprobs[slots] = logprobs
        self._has_logprob[slots] = True

    def _twins(self, parents: Ids, tokens: Ids) -> NDArray[np.bool_]:
        counts = self._top_count[parents]
        width = int(counts.max(initial=0))
        same: NDArray[np.bool_] = self._top_ids[parents, :width] == tokens[:, None]
        return same & (np.arange(width) < counts[:, None])  # [tokens, width]
