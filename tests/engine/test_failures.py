"""One request's failure stays with that request."""

import pytest
import torch

from tests.support.bench import Bench, assert_reports_match, job
from tests.support.models import tiny_model
from workers.engine.startup.selection import build_runner
from workers.messages.jobs import Sampling, StopRules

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
    runner = build_runner(model, 256)
    model.get_input_embeddings().weight.data[POISON] = torch.nan
    error = run_beside_innocents(Bench(runner), eager, job([*SHARED, POISON, 3], top_k=top_k))
    assert (error.status, error.code) == (500, "not_finite")


@pytest.mark.parametrize(
    ("raised", "status"), [(ValueError("secret"), 500), (torch.OutOfMemoryError(), 503)]
)
def test_a_step_that_raises(runner, eager, monkeypatch, raised, status):
    forward = runner.forward

    def failing(segments):
        if any(POISON in segment.tokens for segment in segments):
            raise raised
        return forward(segments)

    monkeypatch.setattr(runner, "forward", failing)
    error = run_beside_innocents(Bench(runner), eager, job([*SHARED, POISON], top_k=1))
    assert error.status == status
    assert "secret" not in error.message


def test_a_step_too_large_for_memory_is_retried_smaller(runner, eager, monkeypatch):
    forward = runner.forward

    def limited(segments):
        if sum(segment.new_count for segment in segments) > 10:
            raise torch.OutOfMemoryError
        return forward(segments)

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
