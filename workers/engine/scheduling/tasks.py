"""A task is a request's job in the engine: it makes sequences, and reports their progress."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from logprobe_workers.engine.scheduling.forks import Forks
from logprobe_workers.engine.scheduling.generation import GenerationState
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.messages.images import with_digests
from logprobe_workers.messages.jobs import GenerationJob, Ids, StopRules, Views
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.reports import Report, Scores
from logprobe_workers.messages.weights import WeightVersion
from logprobe_workers.text.replies.splitting import SplitStream
from logprobe_workers.text.replies.stopping import TextStream
from logprobe_workers.text.tokens.vocabulary import Vocabulary


class Task(ABC):
    streams = False  # whether it reports sequences before they end
    mask_ids = 0  # in all of its sampling masks so far
    generates = False
    is_aborted = False  # whether each sequence's next token is its last
    version: WeightVersion | None = None  # of the weights that it runs on, if they can change

    def __init__(self, upcoming: Iterator[Sequence], backlog_tokens: int) -> None:
        self.running: dict[Sequence, None] = {}  # oldest first
        self.prefilling: deque[Sequence] = deque()  # those running with prompt tokens left to plan
        self.finishing: dict[Sequence, None] = {}  # their last work is planned
        self.waiting: deque[Sequence] = deque()  # preempted ones first
        self.last_scheduled = -1  # the last step that prefilled for it
        self.waiting_since: int | None = None  # the step since which none of its sequences has run
        self.backlog_tokens = backlog_tokens  # tokens of unfinished prompts and choices
        self._upcoming = upcoming  # made on demand: a job may stand for very many sequences

    def next_waiting(self) -> Sequence | None:
        if not self.waiting and (sequence := next(self._upcoming, None)) is not None:
            self.waiting.append(sequence)
        return self.waiting[0] if self.waiting else None

    @property
    def is_done(self) -> bool:
        return not (self.running or self.finishing) and self.next_waiting() is None

    def switch_to(self, version: WeightVersion) -> None:
        """Go on with other weights. None of its sequences may be running."""
        for sequence in self.waiting:
            sequence.restart_scoring()
            sequence.generated = self._with_versions(sequence.generated)
        self.version = version

    def _with_versions(self, parts: list[Scores]) -> list[Scores]:
        """The scores of generated tokens, where those that have no version yet get the task's."""

        def stamped(part: Scores) -> Scores:
            versions = np.full(len(part), self.version, object)
            return Scores({"weight_versions": versions} | part.columns)

        return parts if self.version is None else list(map(stamped, parts))

    @abstractmethod
    def report(self, sequence: Sequence) -> Report | None:
        """The sequence's results since its last report, if there are any."""


def tree_order(prompts: list[Ids]) -> list[int]:
    """The prompts' indices, sorted so that those with a common prefix run while it is cached."""
    return sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes())


def _stop_checker(
    stops: StopRules, vocabulary: Vocabulary, max_tokens: int
) -> TextStream | SplitStream | None:
    if stops.splitting is not None:
        return SplitStream(vocabulary, stops, stops.splitting, max_tokens)
    return TextStream(vocabulary, stops) if stops.strings else None


class GenerationTask(Task):
    def __init__(
        self, job: GenerationJob, namespace: Namespace, vocabulary: Vocabulary, matcher: Any | None
    ) -> None:
        self._job = job
        self._namespace = namespace
        self.streams, self.generates = job.stream, any(job.max_tokens)
        super().__init__(self._sequences(vocabulary, matcher), sum(map(len, job.prompts)))

    def _sequences(self, vocabulary: Vocabulary, matcher: Any | None) -> Iterator[Sequence]:
        job, views = self._job, self._job.prompt_views or Views()
        ends = tuple(job.stops.token_ids & vocabulary.special_ids)
        paths = [with_digests(ids, job.images_of(place)) for place, ids in enumerate(job.prompts)]
        order = tree_order(paths)
        forks = Forks(lambda: (paths[place] for place in order))
        for position, place in enumerate(order):
            prompt, max_tokens = job.prompts[place], job.max_tokens[place]
            start = job.starts[place] if job.starts else 1
            for sample in range(job.samples):
                # A stream's samples may report in any order, so each must have the values.
                lists = job.extra_ids_of(place) if sample == 0 or job.stream else None
                generation = None
                if max_tokens:
                    text = _stop_checker(job.stops, vocabulary, max_tokens)
                    matcher_copy = None if matcher is None else matcher.deep_copy()
                    generation = GenerationState(
                        job, sample, max_tokens, text, matcher_copy, ends, place
                    )
                yield Sequence(
                    place * job.samples + sample,
                    np.asarray(prompt, np.int64),
                    self._namespace,
                    scored_to=len(prompt) if job.prompt_views is None else start,
                    views=views if lists is None else replace(views, has_id_lists=True),
                    generation=generation,
                    forks=partial(forks.of, position),
                    extra_ids=lists,
                    lacks_routes=job.views.routed_experts,
                    images=job.images_of(place),
                )

    def report(self, sequence: Sequence) -> Report | None:
        finished = sequence.finish_reason is not None
        if not finished and not sequence.generated:
            return None
        if not sequence.reported and sequence.index % self._job.samples == 0:
            self.backlog_tokens -= sequence.prompt_length
        wants_prompt = self._job.prompt_views is not None and not sequence.reported
        scored, extra = sequence.prompt_scores() if wants_prompt else (None, None)
        report = Report(
            sequence.index,
            scored=scored,
            generated=Scores.join(self._with_versions(sequence.generated)),
            finish_reason=sequence.finish_reason,
            computed=sequence.computed if finished else 0,
            extra=extra,
            routed_experts=sequence.routed_experts,
        )
        sequence.routed_experts = None
        sequence.scored, sequence.extra, sequence.generated, sequence.reported = [], [], [], True
        return report
