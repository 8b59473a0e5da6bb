"""One request's failure stays with that request."""

import asyncio

import pytest
import torch

from logprobe_workers.deployments.engine_replica import EngineReplica
from logprobe_workers.engine.core import EngineBrokenError
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.messages.jobs import Sampling, StopRules
from logprobe_workers.messages.options import ModelOptions
from tests.support.bench import Bench, assert_reports_match, cpu_runner, job
from tests.support.drawing import NeverTwice
from tests.support.models import tiny_model

POISON = 400
SHARED = [5, 6, 7, 8, 9, 10]


def run_beside_innocents(bench, eager, guilty_job):
    innocents = [
        job([*SHARED, 11, 12], max_tokens=4, top_k=2),
        job([20, 21], max_tokens=9, top_k=0),
    ]
    first, guilty, last = map(bench.add, [innocents[0], guilty_job, innocents[1]])
    bench.finish()
    assert list(bench.errors) == [guilty]
    for task, each in zip([first, last], innocents, strict=True):
        assert_reports_match(bench.reports(task), each, eager)
    assert_reports_match(bench.run(innocents[0]), innocents[0], eager)
    return bench.errors[guilty]


@pytest.mark.parametrize("top_k", [None, 1], ids=["unscored", "scored"])
def test_a_nan_is_an_error_for_its_own_request_only(eager, top_k):
    model = tiny_model()
    model.get_input_embeddings().weight.data[POISON] = torch.nan
    runner = cpu_runner(model, 256)
    error = run_beside_innocents(Bench(runner), eager, job([*SHARED, POISON, 3], top_k=top_k))
    assert (error.status, error.code) == (500, "not_finite")


@pytest.mark.parametrize(
    ("raised", "status"), [(ValueError("secret"), 500), (torch.OutOfMemoryError(), 503)]
)
def test_a_step_that_raises(runner, eager, monkeypatch, raised, status):
    forward = runner.forward

    def failing(feed):
        if POISON in feed.tokens:
            raise raised
        return forward(feed)

    monkeypatch.setattr(runner, "forward", failing)
    error = run_beside_innocents(Bench(runner), eager, job([*SHARED, POISON], top_k=1))
    assert error.status == status
    assert "secret" not in error.message


def test_a_step_too_large_for_memory_is_retried_smaller(runner, eager, monkeypatch):
    forward = runner.forward

    def limited(feed):
        if len(feed.tokens) > 10:
            raise torch.OutOfMemoryError
        return forward(feed)

    monkeypatch.setattr(runner, "forward", limited)
    bench = Bench(runner)
    jobs = [job(list(range(start, start + 20)), max_tokens=3, top_k=1) for start in range(14)]
    tasks = [bench.add(each) for each in jobs]
    bench.finish()
    assert not bench.errors
    for task, each in zip(tasks, jobs, strict=True):
        assert_reports_match(bench.reports(task), each, eager)


def test_settings_that_allow_no_token(runner, eager):
    stops = StopRules(token_ids=frozenset([2]), min_tokens=1)
    impossible = job(SHARED, max_tokens=2, sampling=Sampling(allowed_ids=(2,)), stops=stops)
    assert run_beside_innocents(Bench(runner), eager, impossible).status == 400


def test_decoding_too_large_for_memory_goes_on_with_fewer_sequences(runner, eager, monkeypatch):
    bench, forward, failures = Bench(runner, slots=2048), runner.forward, []
    jobs = [job([start, 5], max_tokens=30, top_k=1) for start in range(16)]
    tasks = [bench.add(each) for each in jobs]
    bench.step()

    def limited(feed):
        if len(feed.rows) > 5:
            failures.append(len(feed.rows))
            raise torch.OutOfMemoryError
        return forward(feed)

    monkeypatch.setattr(runner, "forward", limited)
    for _ in range(20):
        bench.step()
    assert failures == [16, 8]
    assert bench.stats.generated_tokens == 16 + 18 * 4
    bench.finish()
    for task, each in zip(tasks, jobs, strict=True):
        assert_reports_match(bench.reports(task), each, eager)


def test_a_prompt_too_large_for_memory_does_not_lower_the_limit_on_sequences(runner, monkeypatch):
    bench, forward = Bench(runner), runner.forward
    for start in range(8):
        bench.add(job([start, 5], max_tokens=40))
    bench.step()

    def failing(feed):
        if feed.tokens.tolist().count(POISON) > 1:
            raise torch.OutOfMemoryError
        return forward(feed)

    monkeypatch.setattr(runner, "forward", failing)
    bench.add(job([POISON] * 200))
    for _ in range(4):
        bench.step()
    assert (bench.core._limits.tokens, bench.core._limits.sequences) == (12, 256)


class Fragile(NeverTwice):
    """A grammar whose sixth mask fails."""

    masks = 0

    def __init__(self, sixth):
        super().__init__(512)
        self.sixth = sixth

    def compute_bitmask(self):
        self.masks += 1
        return self.sixth() if self.masks == 6 else b"\xff" * 64


@pytest.mark.parametrize(("sixth", "status"), [(lambda: 1 / 0, 500), (lambda: bytes(64), 400)])
def test_a_grammar_that_fails_ends_its_own_stream_after_its_tokens(runner, eager, sixth, status):
    bench, chat = Bench(runner), job(SHARED, max_tokens=9, top_k=1, stream=True)
    guilty, innocent = bench.add(chat, Fragile(sixth)), bench.add(chat)
    for _ in range(12):
        bench.step(flush=False)
    assert {task: error.status for task, error in bench.errors.items()} == {guilty: status}
    assert [len(bench.reports(task)[0].generated) for task in (guilty, innocent)] == [5, 9]
    for task in (guilty, innocent):
        assert_reports_match(bench.reports(task), chat, eager)


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("method", "broken"),
    [
        ("forward", raising(RuntimeError("CUDA error: an illegal memory access"))),
        ("forward", raising(torch.OutOfMemoryError())),
        ("logits", raising(RuntimeError("CUDA error: unspecified launch failure"))),
        ("logits", lambda slots, _: torch.full((len(slots), 512), torch.nan)),
    ],
)
def test_a_runner_that_fails_whatever_it_gets_blames_no_request(
    runner, monkeypatch, method, broken
):
    bench = Bench(runner)
    monkeypatch.setattr(runner, method, broken)
    bench.add(job(SHARED, max_tokens=2))
    with pytest.raises(EngineBrokenError):
        bench.step()


def test_its_replica_fails_the_health_check_and_lets_the_job_move(tiny_folder, monkeypatch):
    replica = EngineReplica(ModelOptions(model=tiny_folder, device="cpu", cache_slots=256))
    monkeypatch.setattr(PackedRunner, "forward", raising(RuntimeError("CUDA error")))

    async def scenario():
        [answer] = [answer async for answer in replica.run(job(SHARED, max_tokens=2))]
        assert answer.code == "engine_stopped"
        replica._engine._thread.join()
        with pytest.raises(RuntimeError, match="died"):
            await replica.check_health()

    asyncio.run(scenario())
