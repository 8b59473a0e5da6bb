"""The CUDA kernels after the logits, on a GPU or else under Triton's interpreter."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from logprobe_workers.engine.startup.hardware import find_hardware
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.messages.jobs import Sampling
from logprobe_workers.messages.options import ModelOptions
from tests.support.drawing import settings_of
from tests.support.fake_gpu import fake_gpu
from tests.support.head import (
    SAMPLINGS,
    assert_draws_match,
    assert_rows_ignore_their_company,
    assert_views_match,
    awkward_logits,
)

pytest.importorskip("triton")

from tests.support.triton_interpreter import interpreting

ON_GPU = torch.cuda.is_available()
HARDWARE = find_hardware(ModelOptions()) if ON_GPU else fake_gpu()
TUNED = with_parts(HARDWARE.backend, HARDWARE.parts)
DEVICE = TUNED.device

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    with nullcontext() if ON_GPU else interpreting():
        yield


@pytest.mark.parametrize("size", [5, 515, 9000, *[128_256, 262_144] * ON_GPU])
def test_summaries_equal_a_stable_sort_and_float64(size):
    logits = 3 * torch.randn(5, size, generator=torch.Generator().manual_seed(0)) - 100
    logits[1] = (logits[1] + 100).round()  # ties, with zeros of both signs
    logits[2, 3:] = logits[3, :-2] = -torch.inf
    logits[4, -1] = 99
    rows, best, ids = TUNED.summarise(logits.to(DEVICE), 20)
    expected = logits.sort(descending=True, stable=True)
    assert torch.equal(ids.cpu(), expected.indices[:, :20])
    assert torch.equal(best.cpu(), expected.values[:, :20])
    log_sums = (logits.double() - expected.values[:, :1]).logsumexp(-1, keepdim=True)
    torch.testing.assert_close(rows.log_sums.cpu().double(), log_sums, rtol=0, atol=2e-6)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_logit_shows_in_the_best_logprob_and_ids_stay_tokens(value):
    logits = torch.randn(3, 300)
    logits[0, 200] = logits[1] = value
    rows, best, ids = TUNED.summarise(logits.to(DEVICE), 3)
    assert rows.normalise(best)[:, 0].isfinite().tolist() == [False, False, True]
    assert 0 <= ids.min() <= ids.max() < 300


@pytest.mark.parametrize("size", [5, 9000, *[128_256] * ON_GPU])
def test_views_equal_float64(size):
    assert_views_match(TUNED, size)


@pytest.mark.parametrize("size", [300, *[50_257, 128_256] * ON_GPU])
def test_a_rows_numbers_ignore_its_company(size):
    assert_rows_ignore_their_company(TUNED, size)


@settings(max_examples=300 if ON_GPU else 12)
@given(
    st.lists(SAMPLINGS, min_size=6, max_size=6),
    st.sampled_from([3, 257, 5000]),
    st.integers(0, 99),
)
def test_draws_equal_the_references(samplings, size, seed):
    assert_draws_match(TUNED, awkward_logits(size), settings_of(samplings, seed * 6 + np.arange(6)))


def test_top_p_counts_only_the_ties_that_top_k_keeps():
    logits = torch.full((3, 5000), -9.0)
    logits[:, [4, 70, 4100, 4200, 4999]], logits[:, 9] = 1, 1.1
    samplings = [Sampling(top_k=4, top_p=top_p) for top_p in (0.2, 0.7, 0.99)]
    probs = assert_draws_match(TUNED, logits, settings_of(samplings))
    assert [row.nonzero()[:, 0].tolist() for row in probs] == [[9], [4, 9, 70], [4, 9, 70, 4100]]


def test_greedy_draws_take_the_lower_id_and_none_may_be_possible():
    logits = torch.full((4, 5000), -9.0)
    logits[:, [4100, 70, 4]], logits[3] = 1, -torch.inf
    own = settings_of([Sampling(0), Sampling(top_p=0), Sampling(top_k=1), Sampling()])
    tokens = TUNED.draw(logits.to(DEVICE), own, TUNED.transfer.upload)
    assert tokens.tolist() == [4, 4, 4, -1]
