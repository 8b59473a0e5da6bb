"""The native CPU kernels after the logits."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from logprobe_workers.engine.kernels.reference import draw as reference
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.messages.jobs import Sampling
from tests.support.drawing import settings_of

numba = pytest.importorskip("numba")

from logprobe_workers.engine.kernels.x86.noise import fill_uniform  # noqa: E402
from logprobe_workers.engine.kernels.x86.summary import summarise  # noqa: E402

pytestmark = pytest.mark.skipif(not cpu().parts, reason="needs AVX2")

NATIVE = with_parts(cpu().backend, cpu().parts)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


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


@numba.njit
def uniform(seed, sample, length, numbers):
    fill_uniform(seed, sample, length, numbers)


@given(st.integers(0, 2**64 - 1), st.integers(0, 10**6), st.integers(0, 10**7))
def test_the_noise_is_numpys(seed, sample, length):
    uniform(np.uint64(seed), sample, length, numbers := np.empty(300))
    expected = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(sample, length)))
    np.testing.assert_array_equal(numbers, expected.random(300))


_SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 1e-300, 0.3, 1, 5]),
    top_k=st.sampled_from([0, 0, 1, 7, 300, 10**9]),
    top_p=st.sampled_from([1, 1, 0, 0.31, 0.93, 0.9999]),
    min_p=st.sampled_from([0, 0, 0.03, 1]),
    temperature_last=st.booleans(),
)


@settings(max_examples=60)
@given(
    st.lists(_SAMPLINGS, min_size=6, max_size=6),
    st.sampled_from([3, 257, 5000]),
    st.integers(0, 99),
)
def test_draws_equal_the_references(samplings, size, seed):
    logits = 3 * normal(6, size)
    logits[1], logits[2] = logits[1].round(), 0  # ties
    logits[3, 2:] = logits[4] = -torch.inf
    logits, own = logits.repeat(4, 1), settings_of(samplings * 4, seed * 24 + np.arange(24))
    expected = reference.draw(logits.clone(), own, NATIVE.transfer.upload)
    assert NATIVE.draw(logits, own, NATIVE.transfer.upload).tolist() == expected.tolist()
    assert expected[4] == -1
