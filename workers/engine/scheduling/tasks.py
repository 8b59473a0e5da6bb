"""A job inside the engine: it hands out sequences, and turns their progress into reports."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from workers.engine.scheduling.lattice import Lattice
from workers.engine.scheduling.sequence import Continuation, Sequence
from workers.messages.jobs import ChoicesJob, GenerationJob, Ids, Question, Views
from workers.messages.reports import Report, Scores
from workers.text.stopping import TextStream
from workers.text.vocabulary import Vocabulary


class Task(ABC):
    def __init__(self, upcoming: Iterator[Sequence], backlog_tokens: int) -> None:
        self.active: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.last_served = -1
        self.idle_since: int | None = None  # the step since which none of its sequences has run
        self.backlog_tokens = backlog_tokens  # given tokens of unfinished prompts and choices
        self._upcoming = upcoming  # made on demand: a job may stand for very many sequences

    def next_waiting(self) -> Sequence | None:
        if not self.waiting and (sequence := next(self._upcoming, None)) is not None:
            self.waiting.append(sequence)
        return self.waiting[0] if self.waiting else None

    @property
    def is_done(self) -> bool:
        return not self.active and self.next_waiting() is None

    @abstractmethod
    def report(self, sequence: Sequence) -> Report | None:
        """What to tell the client now that a step has advanced `sequence`."""


def _tree_order(prompts: list[Ids]) -> list[int]:
    """Prompts with a common prefix run next to each other, while that prefix is still cached."""
    return sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes())


class GenerationTask(Task):
    def __init__(self, job: GenerationJob, vocabulary: Vocabulary, matcher: Any | None) -> None:
        self._job = job
        super().__init__(self._sequences(vocabulary, matcher), sum(map(len, job.prompts)))

    def _sequences(self, vocabulary: Vocabulary, matcher: Any | None) -> Iterator[Sequence]:
        job = self._job
        for place in _tree_order(list(job.prompts)):
            prompt, max_tokens = job.prompts[place], job.max_tokens[place]
            for sample in range(job.samples):
                continuation = None
                if max_tokens:
                    text = TextStream(vocabulary, job.stops) if job.stops.strings else None
                    own_matcher = None if matcher is None else matcher.deep_copy()
                    continuation = Continuation(job, sample, max_tokens, text, own_matcher)
                yield Sequence(
                    place * job.samples + sample,
                    prompt,
                    job.salt,
                    score_from=len(prompt) if job.prompt_views is None else 1,
                    views=job.prompt_views or Views(),
                    continuation=continuation,
                )

    def report(self, sequence: Sequence) -> Report | None:
        finished = sequence.finish_reason is not None
        if not finished and not (self._job.stream and sequence.generated):
            return None
        if not sequence.reported and sequence.index % self._job.samples == 0:
            self.backlog_tokens -= sequence.given
        wants_prompt = self._job.prompt_views is not None and not sequence.reported
        report = Report(
            sequence.index,
            scored=Scores.join(sequence.scored) if wants_prompt else None,
            generated=Scores.join(sequence.generated),
            finish_reason=sequence.finish_reason,
            computed=sequence.computed if finished else 0,
        )
        sequence.scored, sequence.generated, sequence.reported = [], [], True
        return report


class ChoicesTask(Task):
    def __init__(self, job: ChoicesJob, vocabulary: Vocabulary, window: int) -> None:
        self._job = job
        self._vocabulary = vocabulary
        self._window = window
        counts = [len(question.choices) for question in job.questions]
        self._first_index = np.cumsum([0, *counts])
        self._searches: dict[int, tuple[Lattice, Report]] = {}
        tokens = sum(len(q.context) + sum(map(len, q.choices)) for q in job.questions)
        super().__init__(self._sequences(), tokens)

    def _sequences(self) -> Iterator[Sequence]:
        questions = self._job.questions
        for place in _tree_order([question.context for question in questions]):
            question = questions[place]
            for offset, choice in enumerate(question.choices):
                index = int(self._first_index[place]) + offset
                yield self._sequence(index, question, choice, len(choice), self._job.views)

    def _sequence(
        self, index: int, question: Question, path: Ids, scored: int, views: Views
    ) -> Sequence:
        given = np.concatenate([question.context, path])
        score_from = len(given) - scored
        return Sequence(
            index, given, self._job.salt, score_from=score_from, views=views, feed_last=False
        )

    def report(self, sequence: Sequence) -> Report | None:
        if sequence.finish_reason is None:
            return None
        index, scores = sequence.index, Scores.join(sequence.scored)
        place = int(np.searchsorted(self._first_index, index, side="right")) - 1
        question = self._job.questions[place]
        if index in self._searches:
            lattice, report = self._searches.pop(index)
            path = tuple(sequence.tokens[len(question.context) : -1].tolist())
            lattice.expand(path, scores["named_logprobs"][0])
            report = Report(index, report.scored, computed=report.computed + sequence.computed)
        else:
            self.backlog_tokens -= len(scores)
            self.backlog_tokens -= len(question.context) * (index == self._first_index[place])
            if self._job.search is None:
                return Report(index, scores, finish_reason="length", computed=sequence.computed)
            room = self._window - len(question.context)
            lattice = Lattice(
                self._vocabulary, scores, question.ends_with_eos, self._job.search, room
            )
            report = Report(index, scores, computed=sequence.computed)

        for path, candidates in lattice.next_batch():
            # A probe reads one position; its own last token only stands in for the candidates.
            probe = np.array([*path, candidates[0]], np.int64)
            self.waiting.append(self._sequence(index, question, probe, 1, Views(named=candidates)))
        if lattice.is_open:
            self._searches[index] = lattice, report
            return None
        return Report(index, report.scored, None, "length", report.computed, lattice.bounds())
