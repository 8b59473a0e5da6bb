"""The native CPU kernels after the logits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.engine.startup.random_inputs import normal
from tests.support.drawing import settings_of
from tests.support.head import (
    SAMPLINGS,
    assert_draws_match,
    assert_rows_ignore_their_company,
    assert_views_match,
    awkward_logits,
)

pytest.importorskip("numba")

from logprobe_workers.engine.kernels.x86.summary import summarise

pytestmark = pytest.mark.skipif(not cpu().parts, reason="needs AVX2")

NATIVE = with_parts(cpu().backend, cpu().parts)


@pytest.mark.parametrize("size", [5, 640, 50_257])
@pytest.mark.parametrize("count", [1, 20, 32, 256])
def test_summaries_equal_a_stable_sort_and_float64(x86, size, count):
    logits = (3 * normal(6, size + 3) - 100)[:, :size]  # with gaps, as the native head leaves
    logits[1] = (logits[1] + 100).round()  # ties, with zeros of both signs
    logits[2, 3:] = -torch.inf
    logits[3, -1] = 99
    logits[4] = logits[4].sort().values
    rows, best, ids = x86.summary.summarise(logits, count)
    expected = logits.sort(descending=True, stable=True)
    assert torch.equal(ids, expected.indices[:, :count])
    assert torch.equal(best, expected.values[:, :count])
    log_sums = (logits.double() - expected.values[:, :1]).logsumexp(-1, keepdim=True)
    torch.testing.assert_close(rows.log_sums.double(), log_sums, rtol=0, atol=5e-7)


@pytest.mark.parametrize("place", [0, 50, 100])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_logit_shows_in_the_normaliser(place, value):
    logits = normal(2, 101)
    logits[0, place] = value
    assert summarise(logits, 3)[0].log_sums.isfinite().ravel().tolist() == [False, True]


@settings(max_examples=60)
@given(
    st.lists(SAMPLINGS, min_size=6, max_size=6),
    st.sampled_from([3, 257, 5000]),
    st.integers(0, 99),
)
def test_draws_equal_the_references(samplings, size, seed):
    logits = awkward_logits(size).repeat(4, 1)
    assert_draws_match(NATIVE, logits, settings_of(samplings * 4, seed * 24 + np.arange(24)))


@pytest.mark.parametrize("size", [5, 1027, 50_257])
def test_views_equal_float64(x86, size):
    assert_views_match(replace(NATIVE, summarise=x86.summary.summarise), size)


@pytest.mark.parametrize("size", [37, 1027, 50_257])
def test_a_rows_numbers_ignore_its_company(size):
    assert_rows_ignore_their_company(NATIVE, size)
