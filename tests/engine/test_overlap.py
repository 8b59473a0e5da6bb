"""Planning a step while the last one runs changes no result."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.bench import Bench, assert_reports_match, cpu_runner, job
from tests.support.drawing import NeverTwice
from tests.support.fake_gpu import staged
from tests.support.models import tiny_model
from tests.support.oracle import assert_close
from workers.messages.jobs import ChoicesJob, Question, Sampling, StopRules, Views
from workers.text.vocabulary import Vocabulary

# With so few tokens, sequences keep running into each other's.
SIZE, POISON = 6, 5
LETTERS = Vocabulary(
    tuple(bytes([97 + token]) for token in range(SIZE)), frozenset(), frozenset(), False
)


@pytest.fixture(scope="module")
def model():
    return tiny_model(vocab_size=SIZE, initializer_range=0.1, num_hidden_layers=1)


@pytest.fixture(scope="module")
def small(model):
    return cpu_runner(copy.deepcopy(model))


class Faulty:
    """A runner that fails on the poison, or on more tokens than it has memory for."""

    def __init__(self, runner, overlaps, fault=None):
        self._runner, self._fault = runner, fault
        self.backend = replace(runner.backend, overlaps=overlaps, transfer=staged())
        self.feeds = []

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def forward(self, feed):
        self.feeds.append(feed)
        if self._fault == "memory" and len(feed.tokens) > 3:
            raise torch.OutOfMemoryError
        finite = self._runner.forward(feed)
        is_poisoned = POISON in self.table.tokens[feed.slots]
        if is_poisoned and self._fault == "raises":
            raise ValueError
        if is_poisoned and self._fault == "NaN":
            self._runner.layers[0].keys[feed.slots] = torch.nan
            return torch.tensor(False)
        return finite


_TOKENS = st.lists(st.sampled_from([1, 1, 1, 2, 2, 3, 3, 4] * 4 + [POISON]), min_size=1, max_size=6)
_GENERATIONS = st.builds(
    lambda prompts, **fields: job(*prompts, **fields),
    st.lists(_TOKENS, min_size=1, max_size=3),
    max_tokens=st.integers(0, 9),
    top_k=st.sampled_from([None, 0, 2, 20, 25]),
    samples=st.integers(1, 3),
    sampling=st.sampled_from(
        [
            Sampling(temperature=0),
            Sampling(seed=1),
            Sampling(temperature=0, frequency_penalty=0.7, repetition_penalty=1.3),
            Sampling(seed=2, top_p=0.8, allowed_ids=(1, 2)),
            Sampling(seed=3, logit_bias=((POISON, -100),)),
        ]
    ),
    stops=st.sampled_from(
        [
            StopRules(),
            StopRules(token_ids=frozenset([POISON])),
            StopRules(token_ids=frozenset([1, POISON]), min_tokens=2),
            StopRules(strings=("bc", "dd")),
        ]
    ),
    stream=st.booleans(),
)
_IDS = _TOKENS.map(np.array)
_CHOICES = st.builds(
    lambda context, choices, top_k: ChoicesJob((Question(context, tuple(choices)),), Views(top_k)),
    _IDS,
    st.lists(_IDS, min_size=1, max_size=3),
    st.sampled_from([0, 1, 25]),
)
# A job, whether it has a grammar, the steps until the next, and whether it is cancelled then.
_ARRIVALS = st.tuples(
    st.one_of(_GENERATIONS, _GENERATIONS, _CHOICES),
    st.sampled_from([False, False, False, True]),
    st.integers(0, 5),
    st.sampled_from([False, False, True]),
)


def play(runner, arrivals, room, flush):
    bench, kept = Bench(runner, *room, vocabulary=LETTERS), []
    for each, has_grammar, steps, cancel in arrivals:
        task = bench.add(each, NeverTwice(SIZE) if has_grammar else None)
        for _ in range(steps):
            bench.step(flush)
        if cancel:
            bench.core.remove(task)
        else:
            kept.append((task, each))
    bench.finish()
    return [
        (each, bench.errors[task].code if task in bench.errors else bench.reports(task))
        for task, each in kept
    ]


@settings(max_examples=150)
@given(
    st.lists(_ARRIVALS, min_size=1, max_size=6),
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
    assert sum(feed.known.shape[1] for feed in runner.feeds) < 2 * len(header)
