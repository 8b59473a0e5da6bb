"""The generator behind the draws."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from logprobe_workers.engine.kernels.reference import noise
from logprobe_workers.engine.kernels.reference.draw import BLOCK, draw
from logprobe_workers.engine.kernels.reference.transfer import SharedMemory
from logprobe_workers.messages.jobs import Sampling
from tests.support.drawing import settings_of


def test_it_is_split_mix_64():
    bits = noise.split_mix(np.uint64([1234567]), np.arange(3, dtype=np.uint64))
    assert bits.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize("name", ["seed", "sample", "length"])
def test_neighbouring_draws_are_independent(name):
    settings = settings_of([Sampling()] * 20_000, seeds=0)
    settings[name] = np.arange(len(settings))
    numbers = noise.uniform(noise.split_mix(noise.keys(settings)[:, None], np.uint64([0, 1])))
    cells = (numbers * 4).astype(int) @ [1, 4]
    assert chisquare(np.bincount(16 * cells[::2] + cells[1::2], minlength=256)).pvalue > 0.001


def test_the_noise_is_finite_and_reaches_the_far_tail():
    lowest, highest = noise.uniform(np.uint64([0, 2**64 - 1]))
    assert 0 < lowest < 2e-16
    assert 0 < 1 - highest < 2e-16


@pytest.mark.parametrize("rare", [1, BLOCK], ids=["in the block", "in another"])
def test_a_rare_token_wins_as_often_as_it_should(monkeypatch, rare):
    """Its noise is swept over the highest 1e-11 of its range, a tenth of which should win."""
    count, uniform = 4000, noise.uniform

    def swept(bits):
        numbers = uniform(bits)
        numbers[:, 1 if rare == 1 else BLOCK + 1] = 1 - 1e-11 * (np.arange(count) + 0.5) / count
        return numbers

    monkeypatch.setattr(noise, "uniform", swept)
    logits = torch.full((count, BLOCK + 1), -torch.inf)
    logits[:, 0], logits[:, rare] = 0, np.log(1e-12)
    tokens = draw(logits, settings_of([Sampling()] * count), SharedMemory().upload)
    assert (tokens == rare).sum() == pytest.approx(count / 10, abs=45)
