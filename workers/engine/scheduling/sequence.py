"""One path through the prefix tree: given tokens to score, then perhaps tokens to generate."""

from collections.abc import Callable

import numpy as np

from logprobe_workers.engine.scheduling.generation import GenerationState
from logprobe_workers.messages.jobs import IdLists, Ids, Views
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.reports import Column, Scores


class Sequence:
    """While it runs, its tokens and slots are in a row of the `SequenceTable`."""

    def __init__(
        self,
        index: int,
        given: Ids,
        namespace: Namespace,
        *,
        score_from: int,
        views: Views,
        generation: GenerationState | None = None,
        feed_last: bool = True,
        forks: Callable[[], list[int]] = list,
        listed: Ids | IdLists | None = None,
    ) -> None:
        """Positions from `score_from` are scored. `feed_last=False` spares the last token's
        forward pass, which only a successor would need. `forks` gives the lengths at which the
        task's later sequences part from this one."""
        self.index = index
        self.namespace = namespace
        self.views = views
        self.generation = generation
        self.feed_last = feed_last
        self.forks = forks
        self.listed = listed
        self.given = len(given)
        self.tokens = given  # with those generated until it last left its row
        self.row = -1
        self.scored_to = self.next_to_score = score_from  # as committed, and as planned
        self.computed = 0
        self.scored: list[Scores] = []
        self.listed_logprobs: list[Column] = []  # of `IdLists`, without padding
        self.generated: list[Scores] = []
        self.reported = False
        self.finish_reason: str | None = None

    @property
    def max_tokens(self) -> int:
        return 0 if self.generation is None else self.generation.max_tokens

    def take_scored(self, scores: Scores) -> None:
        """A step pads all lists to its longest, and the sequence keeps only its own share."""
        columns = dict(scores.columns)
        names = [name for name in columns if name.startswith("listed_")]
        if isinstance(self.listed, np.ndarray):
            columns |= {name: columns[name][:, : self.listed.shape[1]] for name in names}
        elif names:
            self.listed_logprobs.append(columns["listed_logprobs"][columns["listed_ids"] >= 0])
            columns = {name: column for name, column in columns.items() if name not in names}
        self.scored.append(Scores(columns))
