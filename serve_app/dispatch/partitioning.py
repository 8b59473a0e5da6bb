"""Cuts a job into parts that can run apart, and maps their reports back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from logprobe_workers.messages.images import with_digests
from logprobe_workers.messages.jobs import ChoicesJob, Ids, Job, images_by_prompt, shared_length

SMALLEST_PART = 1024  # tokens of work; below this a call costs more than it spreads
_USUAL_REPLY = 256  # chat clients set no `max_tokens`, and seldom fill the window


@dataclass(frozen=True)
class Part:
    places: Sequence[int]  # of its prompts or questions in the whole job
    shareable: int  # distinct prompt tokens, which a cache may hold already
    unshared: int  # tokens to generate, or choices' tokens


def prompts_of(job: Job) -> Sequence[Ids]:
    """The prompts as keys to compare, in which images differ."""
    prompts = [q.context for q in job.questions] if isinstance(job, ChoicesJob) else job.prompts
    images = images_by_prompt(job)
    return list(map(with_digests, prompts, images)) if any(images) else prompts


def first_indices(job: Job) -> list[int]:
    """Each prompt's or question's first report index, and then the number of reports."""
    if isinstance(job, ChoicesJob):
        return [0, *np.cumsum([len(q.choices) for q in job.questions]).tolist()]
    return list(range(0, len(job.prompts) * job.samples + 1, job.samples))


def select(job: Job, places: Sequence[int]) -> Job:
    if isinstance(job, ChoicesJob):
        return replace(job, questions=tuple(job.questions[place] for place in places))

    def chosen(column: tuple[Any, ...]) -> tuple[Any, ...]:
        return column and tuple(column[place] for place in places)

    return replace(
        job,
        prompts=chosen(job.prompts),
        max_tokens=chosen(job.max_tokens),
        starts=chosen(job.starts),
        extra_ids=chosen(job.extra_ids),
        seeds=chosen(job.seeds),
        images=chosen(job.images),
    )


def split(job: Job, most_parts: int) -> list[Part]:
    """Returns parts of about equal work. Each cut costs the prefix that its neighbours share, so
    it is made where that is shortest."""
    prompts, unshared = prompts_of(job), _unshared_tokens(job)
    if len(prompts) == 1:
        return [Part([0], len(prompts[0]), unshared[0])]
    order = sorted(range(len(prompts)), key=lambda place: prompts[place].tobytes())
    shared = np.array([0, *(shared_length(prompts[a], prompts[b]) for a, b in pairwise(order))])
    fresh = np.array([len(prompts[place]) for place in order]) - shared
    before = np.cumsum([0, *(fresh + [unshared[place] for place in order])])  # work before each cut
    count = max(1, min(most_parts, len(prompts), before[-1] // SMALLEST_PART))
    size = before[-1] / count
    cuts = {0, len(prompts)}
    for number in range(1, count):
        distance = np.abs(before[1:-1] - number * size)
        is_near = distance <= max(size / 4, distance.min())
        cuts.add(1 + int(np.lexsort((distance, shared[1:], ~is_near))[0]))
    return [
        Part(
            order[start:stop],
            int(fresh[start:stop].sum() + shared[start]),
            sum(unshared[place] for place in order[start:stop]),
        )
        for start, stop in pairwise(sorted(cuts))
    ]


def _unshared_tokens(job: Job) -> list[int]:
    if isinstance(job, ChoicesJob):
        return [sum(map(len, question.choices)) for question in job.questions]
    return [job.samples * min(tokens, _USUAL_REPLY) for tokens in job.max_tokens]
