"""Splitting and retrying change no result: the real engine, behind calls that fail on cue."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import ChoicesJob, GenerationJob, Question, Sampling, Views
from logprobe_workers.messages.reports import Report, merge_reports
from serve_app.dispatch.dispatcher import Dispatcher, ReplicaLostError
from serve_app.dispatch.placement import Placer
from tests.cluster.load import random_ids
from tests.support.oracle import assert_close

PROMPTS = tuple(np.array(random_ids(seed, 200)) for seed in range(18))
GENERATION = GenerationJob(
    PROMPTS,
    tuple(at % 4 for at in range(len(PROMPTS))),
    samples=3,
    prompt_views=Views(),
    sampling=Sampling(seed=7),
)
STREAM = replace(GENERATION, stream=True)
CHOICES = ChoicesJob(
    tuple(
        Question(prompt, tuple(np.array([9 + at, 4]) for at in range(1 + place % 3)))
        for place, prompt in enumerate(PROMPTS)
    )
)


class Replicas:
    """Call number i passes on `lifetimes[i]` reports, one at a time, and then is lost."""

    def __init__(self, engine, lifetimes=(), refused=False):
        self.engine, self.lifetimes, self.refused = engine, list(lifetimes), refused
        self.jobs, self.open = [], 0

    async def call(self, job, hint):
        self.jobs.append(job)
        left = self.lifetimes.pop(0) if self.lifetimes else -1
        self.open += 1
        try:
            async with aclosing(self.engine.run(job)) as batches:
                async for reports in batches:
                    for report in reports:
                        if left == 0:
                            raise ReplicaLostError(self.refused)
                        left -= 1
                        yield [report]
        finally:
            self.open -= 1

    def run(self, job, most_replicas=1):
        async def collect():
            try:
                batches = Dispatcher(self.call, most_replicas, Placer(8192), lambda: None).run(job)
                return [report async for reports in batches for report in reports]
            finally:
                for _ in range(100):  # turns of the loop, in which cancelled calls end
                    await asyncio.sleep(0)
                assert self.open == 0

        return asyncio.run(collect())


@pytest.fixture
def engine(local):
    return local.workers.engine


@pytest.mark.parametrize("most_replicas", [1, 3])
@pytest.mark.parametrize(
    ("job", "lifetimes"),
    [
        *((job, lives) for job in (GENERATION, CHOICES) for lives in ([], [0], [4], [1, 8, 2])),
        (STREAM, []),
        (STREAM, [0, 0]),
    ],
)
def test_each_sequence_is_reported_once_and_unchanged(engine, job, lifetimes, most_replicas):
    expected = {report.index: report for report in merge_reports(Replicas(engine).run(job))}
    replicas = Replicas(engine, lifetimes)
    reports = replicas.run(job, most_replicas)
    assert len(replicas.jobs) == most_replicas + len(lifetimes)
    assert sorted(report.index for report in reports if report.finish_reason) == sorted(expected)
    for report in merge_reports(reports):
        twin = expected[report.index]
        for actual, wanted in (report.scored, twin.scored), (report.generated, twin.generated):
            if wanted is not None:
                assert actual["ids"].tolist() == wanted["ids"].tolist()
                assert_close(actual["logprobs"], wanted["logprobs"])


def test_finished_prompts_are_not_sent_again(engine):
    replicas = Replicas(engine, [5])
    replicas.run(replace(GENERATION, samples=1))
    assert [len(job.prompts) for job in replicas.jobs] == [18, 13]


@pytest.mark.parametrize("most_replicas", [1, 3])
def test_a_stream_under_way_is_an_error_that_ends_its_other_parts(most_replicas):
    async def endless(job):
        while True:
            yield [Report(0)]
            await asyncio.sleep(0)

    replicas = Replicas(SimpleNamespace(run=endless), [1])
    with pytest.raises(RequestError, match="middle of the stream"):
        replicas.run(STREAM, most_replicas)
    assert len(replicas.jobs) == most_replicas


def test_a_job_that_takes_down_every_replica_is_given_up(engine):
    replicas = Replicas(engine, [0] * 9)
    with pytest.raises(RequestError, match="4 replicas in turn") as raised:
        replicas.run(CHOICES)
    assert (raised.value.status, len(replicas.jobs)) == (503, 4)


def test_refusals_do_not_count_against_a_job(engine):
    assert len(Replicas(engine, [0] * 5, refused=True).run(CHOICES)) == 36
