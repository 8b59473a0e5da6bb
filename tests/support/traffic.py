"""Random traffic on a model of a few tokens, with cancellations and a runner that may fail."""

from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from hypothesis import strategies as st

from logprobe_workers.engine.scheduling import scheduler
from logprobe_workers.messages.jobs import ChoicesJob, Question, Sampling, StopRules, Views
from logprobe_workers.text.tokens.vocabulary import Vocabulary
from tests.support.bench import Bench, job
from tests.support.drawing import NeverTwice
from tests.support.fake_gpu import staged

# With so few tokens, sequences keep running into each other's.
SIZE, POISON = 6, 5
LETTERS = Vocabulary(
    tuple(bytes([97 + token]) for token in range(SIZE)), frozenset(), frozenset(), False
)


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
            for layer in self._runner.layers[:1]:
                layer.keys[(feed.sliding or feed).slots] = torch.nan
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
ARRIVALS = st.tuples(
    st.one_of(_GENERATIONS, _GENERATIONS, _CHOICES),
    st.sampled_from([False, False, False, True]),
    st.integers(0, 5),
    st.sampled_from([False, False, True]),
)


# With the usual least share, such short prompts would never be fed twice in one step.
@mock.patch.object(scheduler, "_SMALLEST_SHARE", 1)
def play(runner, arrivals, room, flush, **pools):
    bench, kept = Bench(runner, *room, vocabulary=LETTERS, **pools), []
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
