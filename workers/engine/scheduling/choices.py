"""The task that scores choices, and searches their other tokenizations."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from logprobe_workers.engine.scheduling.forks import Forks
from logprobe_workers.engine.scheduling.lattice import Expansion, Lattice
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.tasks import Task, tree_order
from logprobe_workers.messages.images import with_digests
from logprobe_workers.messages.jobs import ChoicesJob, Ids, Question, Views
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.reports import Column, Report, Scores
from logprobe_workers.text.tokens.vocabulary import Vocabulary


@dataclass
class _Search:
    question: Question
    lattice: Lattice
    report: Report  # of the canonical spelling, with all that has been computed since
    expansions: dict[Sequence, Expansion] = field(default_factory=dict)  # of this round
    results: dict[Sequence, Column] = field(default_factory=dict)  # of those that have ended


class ChoicesTask(Task):
    def __init__(
        self, job: ChoicesJob, namespace: Namespace, vocabulary: Vocabulary, window: int
    ) -> None:
        self._job = job
        self._namespace = namespace
        self._vocabulary = vocabulary
        self._window = window
        counts = [len(question.choices) for question in job.questions]
        self._first_index = np.cumsum([0, *counts])
        self._searches: dict[int, _Search] = {}
        tokens = sum(len(q.context) + sum(map(len, q.choices)) for q in job.questions)
        super().__init__(self._sequences(), tokens)

    def report(self, sequence: Sequence) -> Report | None:
        index, scores = sequence.index, Scores.join(sequence.scored)
        if (search := self._searches.get(index)) is not None:
            search.results[sequence] = scores["extra_logprobs"]
            search.report = replace(
                search.report, computed=search.report.computed + sequence.computed
            )
            is_complete = len(search.results) == len(search.expansions)
            return self._continue_search(search) if is_complete else None
        place = int(self._first_index.searchsorted(index, side="right")) - 1
        question, is_first = self._job.questions[place], index == self._first_index[place]
        self.backlog_tokens -= len(scores) + (len(question.context) if is_first else 0)
        report = Report(index, scores, finish_reason="length", computed=sequence.computed)
        if self._job.search is None:
            return report
        room = self._window - len(question.context)
        lattice = Lattice(self._vocabulary, scores, question.ends_with_eos, self._job.search, room)
        self._searches[index] = search = _Search(question, lattice, report)
        return self._continue_search(search)

    def _continue_search(self, search: _Search) -> Report | None:
        index = search.report.index
        # The order in which sequences end follows the load, and must not be that of the sums.
        for sequence, expansion in search.expansions.items():
            search.lattice.expand(expansion, search.results.pop(sequence))
        search.expansions.clear()
        for expansion in search.lattice.next_expansions():
            views = Views(extra_ids=expansion.candidates)
            sequence = self._sequence(
                index, search.question, expansion.tokens, len(expansion.nodes), views
            )
            search.expansions[sequence] = expansion
            self.waiting.append(sequence)
        if search.expansions:
            return None
        del self._searches[index]
        return replace(search.report, bounds=search.lattice.bounds())

    def _sequences(self) -> Iterator[Sequence]:
        forks = Forks(lambda: (np.append(_path(q), ids[:-1]) for _, q, ids in self._in_order()))
        for turn, (index, question, choice) in enumerate(self._in_order()):
            sequence = self._sequence(index, question, choice, len(choice), self._job.views)
            sequence.forks = partial(forks.of, turn)
            yield sequence

    def _in_order(self) -> Iterator[tuple[int, Question, Ids]]:
        questions = self._job.questions
        for place in tree_order(list(map(_path, questions))):
            question = questions[place]
            for offset in tree_order(list(question.choices)):
                yield int(self._first_index[place]) + offset, question, question.choices[offset]

    def _sequence(
        self, index: int, question: Question, path: Ids, scored: int, views: Views
    ) -> Sequence:
        tokens = np.concatenate([question.context, path], dtype=np.int64)
        first, images = len(tokens) - scored, question.images
        return Sequence(
            index, tokens, self._namespace, first, views, feed_last=False, images=images
        )


def _path(question: Question) -> Ids:
    return with_digests(question.context, question.images)
