"""Planning a step while the last one runs changes no result."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logprobe_workers.messages.jobs import ChoicesJob, Sampling
from tests.support.bench import Bench, assert_reports_match, cpu_runner, job
from tests.support.models import tiny_model
from tests.support.oracle import assert_close
from tests.support.traffic import ARRIVALS, SIZE, Faulty, play


@pytest.fixture(scope="module")
def model():
    return tiny_model(vocab_size=SIZE, initializer_range=0.1, num_hidden_layers=1)


@pytest.fixture(scope="module")
def small(model):
    return cpu_runner(copy.deepcopy(model))


@settings(max_examples=150)
@given(
    st.lists(ARRIVALS, min_size=1, max_size=6),
    st.tuples(st.integers(17, 60), st.integers(1, 30), st.integers(1, 8)),
    st.sampled_from([None, None, "raises", "NaN", "memory"]),
    st.booleans(),
)
def test_overlapped_steps_equal_single_ones(small, model, arrivals, room, fault, flush):
    single, overlapped = (
        play(Faulty(small, on, fault), arrivals, room, flush) for on in (False, True)
    )
    for (each, expected), (_, actual) in zip(single, overlapped, strict=True):
        if not isinstance(expected, list):
            assert fault in ("raises", "NaN")
            assert actual == expected
            continue
        assert [r.finish_reason for r in actual] == [r.finish_reason for r in expected]
        for left, right in zip(actual, expected, strict=True):
            for part in ("scored", "generated"):
                if ours := getattr(left, part):
                    assert ours["ids"].tolist() == getattr(right, part)["ids"].tolist()
                    assert_close(ours["logprobs"], getattr(right, part)["logprobs"])
                else:
                    assert not getattr(right, part)
        if not isinstance(each, ChoicesJob):
            assert_reports_match(actual, each, model)


def test_a_token_is_fed_before_the_host_knows_it(small, model):
    runner, chat = Faulty(small, True), job([1, 2], [3], max_tokens=70, sampling=Sampling(seed=0))
    bench = Bench(runner)
    assert_reports_match(bench.run(chat), chat, model)
    assert [feed.tokens.tolist() for feed in runner.feeds[1:]] == [[-1, -1]] * 69
    assert bench.stats.computed_tokens == bench.stats.cached_slots == 3 + 2 * 69


@pytest.mark.parametrize("steps", [2, 3])
def test_a_newcomer_may_bring_the_very_token_that_is_being_drawn(small, model, steps):
    chat = job([1, 2], max_tokens=8, top_k=2, sampling=Sampling(seed=4))
    [alone] = Bench(small).run(chat)
    echo = job([1, 2, *alone.generated["ids"]], top_k=2)
    bench = Bench(Faulty(small, True))
    first = bench.add(chat)
    for _ in range(steps):
        bench.step()
    assert_reports_match(bench.run(echo), echo, model)
    assert_reports_match(bench.reports(first), chat, model)
    assert bench.reports(first)[0].generated["ids"].tolist() == alone.generated["ids"].tolist()
    assert bench.stats.cached_slots == 10


def test_a_context_goes_to_the_device_once(small):
    runner, header = Faulty(small, True), [1, 2, 3, 4] * 50
    bench = Bench(runner, slots=1024)
    bench.run(job(header))
    for token in range(4):
        bench.run(job([*header, token], [*header, token, 1], max_tokens=20))
    assert sum(feed.table_updates.shape[1] for feed in runner.feeds) < 2 * len(header)
