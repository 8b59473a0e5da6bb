"""The CUDA kernels after the logits, on a GPU or else under Triton's interpreter."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from logprobe_workers.engine.kernels.reference.draw import probabilities
from logprobe_workers.engine.kernels.reference.transfer import SharedMemory
from logprobe_workers.engine.startup.hardware import find_hardware
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.messages.jobs import Sampling
from logprobe_workers.messages.options import ModelOptions
from tests.support.drawing import settings_of
from tests.support.fake_gpu import fake_gpu

pytest.importorskip("triton")

from tests.support.triton_interpreter import interpreting

ON_GPU = torch.cuda.is_available()
HARDWARE = find_hardware(ModelOptions()) if ON_GPU else fake_gpu()
TUNED = with_parts(HARDWARE.backend, HARDWARE.parts)
DEVICE = TUNED.device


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


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_logit_shows_in_the_best_logprob_and_ids_stay_tokens(value):
    logits = torch.randn(3, 300)
    logits[0, 200] = logits[1] = value
    rows, best, ids = TUNED.summarise(logits.to(DEVICE), 3)
    assert rows.normalise(best)[:, 0].isfinite().tolist() == [False, False, True]
    assert 0 <= ids.min() <= ids.max() < 300


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.7),
        Sampling(1.5, top_p=0.6),
        Sampling(2, top_k=7, top_p=0.9, min_p=0.1),
        Sampling(3, top_p=0.8, temperature_last=True),
    ],
    ids=str,
)
def test_draws_follow_the_references_probabilities(sampling):
    count, row = (
        100_000 if ON_GPU else 250,
        (2 * torch.randn(1, 24, generator=torch.manual_seed(0))).round(),
    )
    settings = settings_of([sampling] * count)
    expected = probabilities(row.clone(), settings[:1], SharedMemory().upload)[0].double()
    tokens = TUNED.draw(row.repeat(count, 1).to(DEVICE), settings, TUNED.transfer.upload)
    seen, expected = tokens.bincount(minlength=24).cpu(), expected / expected.sum() * count
    assert not seen[expected == 0].any()
    cells = [[*x[expected >= 5], x[expected < 5].sum() + 1e-9] for x in (seen.double(), expected)]
    assert chisquare(*np.array(cells)).pvalue > 0.01


def test_greedy_draws_take_the_lower_id_and_none_may_be_possible():
    logits = torch.full((4, 5000), -9.0)
    logits[:, [4100, 70, 4]], logits[3] = 1, -torch.inf
    settings = settings_of([Sampling(0), Sampling(top_p=0), Sampling(top_k=1), Sampling()])
    tokens = TUNED.draw(logits.to(DEVICE), settings, TUNED.transfer.upload)
    assert tokens.tolist() == [4, 4, 4, -1]
