"""One path through the prefix tree: a prompt to score, then perhaps tokens to generate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from logprobe_workers.engine.scheduling.generation import GenerationState
from logprobe_workers.messages.images import Images, outside_spans
from logprobe_workers.messages.jobs import IdLists, Ids, Views
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.reports import Column, FinishReason, Scores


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
    extra_ids: IdLists | None = None  # besides those of `views`
    lacks_routes: bool = False  # its prompt's routed experts are wanted, and not yet committed
    images: Images = ()

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.row = -1  # unless it is running
        self._first_to_score = self.scored_to
        self.next_to_score = self.scored_to  # counts planned steps too
        self.computed = 0  # prompt tokens that were not found in the cache
        self.scored: list[Scores] = []  # this and the next two: committed, and not yet reported
        self.extra: list[Scores] = []  # of `extra_ids`, end to end
        self.generated: list[Scores] = []
        self.routed_experts: Column | None = None  # of its prompt, until they are reported
        self.reported = False
        self.finish_reason: FinishReason | None = None

    @property
    def max_tokens(self) -> int:
        return 0 if self.generation is None else self.generation.max_tokens

    def restart_scoring(self) -> None:
        """Drop the prompt's results, unless a token has been drawn. It must not be running."""
        if len(self.tokens) == self.prompt_length:
            self.next_to_score = self.scored_to = self._first_to_score
            self.lacks_routes |= self.routed_experts is not None
            self.scored, self.extra, self.routed_experts = [], [], None

    def prompt_scores(self) -> tuple[Scores, Scores | None]:
        """All of `scored`, and any `extra`, with zeros for the positions within images."""
        scored, extra = Scores.join(self.scored), Scores.join(self.extra) if self.extra else None
        if not self.images:
            return scored, extra
        is_text = outside_spans(self.images, range(self.prompt_length))
        scored = _spread_over(scored, is_text[self._first_to_score :])
        scored.columns["ids"] = self.tokens[self._first_to_score : self.prompt_length]
        if extra is not None and (lists := self.extra_ids) is not None:
            extra = _spread_over(extra, is_text[lists.start :].repeat(lists.counts))
        return scored, extra

    def take_scored(self, scores: Scores) -> None:
        """Keep the scores of the chunk that ends at `scored_to`. The step has padded its lists of
        extra ids, and put them after the ids of `views`."""
        if self.extra_ids is not None:
            positions = np.arange(self.scored_to - len(scores), self.scored_to)
            rows, places = np.nonzero(self.extra_ids.table(positions) >= 0)
            common = len(self.views.extra_ids)
            extra = {
                n: scores[f"extra_{n}"] for n in ("logprobs", "ranks") if f"extra_{n}" in scores
            }
            self.extra.append(
                Scores({n: table[rows, common + places] for n, table in extra.items()})
            )
            kept = {f"extra_{n}": table[:, :common].copy() for n, table in extra.items()}
            scores = Scores(scores.columns | kept)
        self.scored.append(scores)


def _spread_over(scores: Scores, is_given: Column) -> Scores:
    """Puts the rows where `is_given` says, among rows of zeros."""
    columns = {}
    for name, column in scores.columns.items():
        columns[name] = np.zeros((len(is_given), *column.shape[1:]), column.dtype)
        columns[name][is_given] = column
    return Scores(columns)
