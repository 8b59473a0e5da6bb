"""One path through the prefix tree: a prompt to score, then perhaps tokens to generate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from logprobe_workers.engine.scheduling.generation import GenerationState
from logprobe_workers.messages.jobs import IdLists, Ids, Views
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.reports import Column, Scores


@dataclass(eq=False)
class Sequence:
    """While it runs, its tokens and slots are in a row of the `SequenceTable`."""

    index: int  # of its reports
    tokens: Ids  # the prompt, and what it had generated when it last stopped running
    namespace: Namespace
    scored_to: int  # the first prompt position whose score is wanted and not yet committed
    views: Views
    generation: GenerationState | None = None
    feed_last: bool = True  # False spares the last token's pass, which only a successor needs
    forks: Callable[[], list[int]] = list  # lengths at which the task's later sequences branch off
    listed: Ids | IdLists | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.row = -1  # unless it is running
        self.next_to_score = self.scored_to  # counts planned steps too
        self.computed = 0  # prompt tokens that were not found in the cache
        self.scored: list[Scores] = []  # this and the next two: committed, and not yet reported
        self.listed_logprobs: list[Column] = []  # of `IdLists`, without padding
        self.generated: list[Scores] = []
        self.reported = False
        self.finish_reason: str | None = None

    @property
    def max_tokens(self) -> int:
        return 0 if self.generation is None else self.generation.max_tokens

    def take_scored(self, scores: Scores) -> None:
        """Keep a chunk's scores, without the padding that the step added to its lists of ids."""
        columns = dict(scores.columns)
        names = [name for name in columns if name.startswith("listed_")]
        if isinstance(self.listed, np.ndarray):
            columns |= {name: columns[name][:, : self.listed.shape[1]] for name in names}
        elif names:
            self.listed_logprobs.append(columns["listed_logprobs"][columns["listed_ids"] >= 0])
            columns = {name: column for name, column in columns.items() if name not in names}
        self.scored.append(Scores(columns))
