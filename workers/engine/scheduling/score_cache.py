"""Raw scores kept with the tree's slots, so that a repeated echo needs not even the head.

The best alternatives belong to the slot they follow; a token's logprob belongs to its slot.
A score is *available* once it is stored, or a planned step will compute it. Steps are committed in
order and read here only then, so such a score need not be computed again.
"""

import numpy as np
from numpy.typing import NDArray

from logprobe_workers.messages.jobs import Ids, Views
from logprobe_workers.messages.reports import Column, Scores

CACHED_ALTERNATIVES = 20
BYTES_PER_SLOT = CACHED_ALTERNATIVES * 8 + 8

Floats = NDArray[np.float32]


def is_cacheable(views: Views) -> bool:
    """Whether the views need nothing but a token's logprob and a few best alternatives."""
    return views.top_k <= CACHED_ALTERNATIVES and not (
        views.ranks
        or views.entropy
        or views.needs_sampler
        or views.nucleus_p is not None
        or views.extra_ids
        or views.has_id_lists
        or views.temperature != 1
        or views.variance
        or views.groups
        or views.hidden_states
        or views.routed_experts
    )


class ScoreCache:
    def __init__(self, capacity: int, width: int) -> None:
        """`width` is `CACHED_ALTERNATIVES`, unless the vocabulary is smaller."""
        self._columns = np.arange(width)
        self.no_slot = capacity  # stands in for a token that has none; its values mean nothing
        self._top_ids = np.zeros((capacity, width), np.int32)
        self._top_logprobs = np.zeros((capacity, width), np.float32)
        self._top_count = np.zeros(capacity, np.int8)
        self._top_available = np.zeros(capacity, np.int8)
        self._logprobs = np.zeros(capacity + 1, np.float32)
        self._logprob_available = np.zeros(capacity + 1, np.bool_)

    def forget(self, slots: Ids) -> None:
        self._top_count[slots] = self._top_available[slots] = 0
        self._logprob_available[slots] = False

    def will_have_best(self, slot: int, count: int) -> bool:
        return bool(self._top_available[slot] >= count)

    def missing(self, parents: Ids, slots: Ids, tokens: Ids, top_k: int) -> tuple[Ids, float]:
        """Returns the places of the tokens whose scores need the head, and the cached logprob of
        the last token in case it has no slot."""
        self._logprob_available[self.no_slot] = False
        known = self._logprob_available[slots]
        # A token among its parent's best has its value there.
        if len(unknown := np.flatnonzero(~known & (self._top_count[parents] > 0))):
            above = parents[unknown]
            is_stored = self._columns < self._top_count[above, None]
            rows, columns = np.nonzero((self._top_ids[above] == tokens[unknown, None]) & is_stored)
            self.store_logprobs(slots[unknown[rows]], self._top_logprobs[above[rows], columns])
            known[unknown[rows]] = True
        places = np.flatnonzero(~known | (self._top_available[parents] < top_k))
        return places, float(self._logprobs[self.no_slot])

    def expect_best(self, slots: Ids | int, count: int) -> None:
        self._top_available[slots] = np.maximum(self._top_available[slots], count)

    def expect_logprobs(self, slots: Ids) -> None:
        self._logprob_available[slots] = True

    def withdraw(self, head_slots: Ids, slots: Ids) -> None:
        """Mark the scores of a failed step as no longer available."""
        self._top_available[head_slots] = self._top_count[head_slots]
        self._logprob_available[slots] = False

    def store_best(self, slots: Ids, top_ids: Column, top_logprobs: Floats) -> None:
        count = top_ids.shape[1]
        if not (wider := self._top_count[slots] < count).all():
            slots, top_ids, top_logprobs = slots[wider], top_ids[wider], top_logprobs[wider]
        self._top_ids[slots, :count] = top_ids
        self._top_logprobs[slots, :count] = top_logprobs
        self._top_count[slots] = count
        self.expect_best(slots, count)

    def store_logprobs(self, slots: Ids, logprobs: Floats) -> None:
        self._logprobs[slots] = logprobs
        self._logprob_available[slots] = True

    def best(self, slots: Ids, count: int) -> tuple[Column, Floats]:
        return self._top_ids[slots, :count], self._top_logprobs[slots, :count]

    def read(
        self, parents: Ids, slots: Ids, tokens: Ids, top_k: int, last_logprob: float
    ) -> Scores:
        """The tokens' cached scores. `last_logprob` is for a last token that has no slot."""
        self._logprobs[self.no_slot] = last_logprob
        logprobs = self._logprobs[slots]
        top_ids, top_logprobs = self.best(parents, top_k)
        # A token must equal its top-k entry, also where PyTorch's kernels round two runs apart.
        rows, columns = np.nonzero(top_ids == tokens[:, None])
        logprobs[rows] = top_logprobs[rows, columns]
        return Scores(
            {"ids": tokens, "logprobs": logprobs, "top_ids": top_ids, "top_logprobs": top_logprobs}
        )
