"""The checks that the kernels after the logits must pass at start-up: their numbers are right, and
a row has the same bits alone as in company."""

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import SETTINGS
from logprobe_workers.engine.kernels.interface import Backend
from logprobe_workers.engine.kernels.reference import draw as reference
from logprobe_workers.engine.kernels.reference.transfer import SharedMemory
from logprobe_workers.engine.runners.runner import Runner, UnsupportedModelError
from logprobe_workers.engine.startup.random_inputs import normal

_TEMPERATURE = 0.7
_DRAWS = 2  # for each of the settings


def check_summary(backend: Backend, runner: Runner) -> None:
    logits = 3 * normal(3, runner.vocab_size) - 50
    logits[1] = logits[1].round()  # ties
    logits[2, 3:] = -torch.inf
    ids, logprobs, *moments = together = _summary(backend, logits.to(backend.device), 5)
    expected = logits.double().log_softmax(-1).sort(descending=True, stable=True)
    is_close = torch.allclose(logprobs.double(), expected.values[:, :5], 0, 1e-5)
    if not (is_close and torch.equal(ids, expected.indices[:, :5])):
        raise UnsupportedModelError("its best tokens or their logprobs differ from PyTorch's")
    if not torch.allclose(torch.stack(moments).double(), _moments(logits), 0, 1e-4):
        raise UnsupportedModelError("its entropies or variances differ from PyTorch's")
    ids, logprobs, *moments = _summary(backend, _unaligned(logits[1:2], backend), 7)
    if not _is_row([ids[:, :5], logprobs[:, :5], *moments], together, 1):
        raise UnsupportedModelError("a row's numbers change with its company")


def check_draw(backend: Backend, runner: Runner) -> None:
    """Compares seeded draws with the reference's. A few likely tokens lie far apart, so that
    rounding cannot move a nucleus."""
    size = runner.vocab_size
    # Temperature, top-p, min-p, top-k, and whether the temperature comes last.
    samplers = [(0.7, 0.8, 0, 0, 0), (2, 0.9, 0.3, 5, 1), (0, 1, 0, 0, 0), (16, 1, 0, 0, 0)]
    samplers.append((16, 1, 0, size // 3, 0))  # cuts among the many unlikely tokens, which tie
    settings = np.zeros(len(samplers) * _DRAWS, SETTINGS)
    settings[["temperature", "top_p", "min_p", "top_k", "temperature_last"]] = samplers * _DRAWS
    settings["seed"] = np.random.default_rng(0).integers(2**64, size=len(settings), dtype=np.uint64)
    settings["sample"], settings["length"] = 1, np.arange(len(settings))
    logits = (8 * normal(1, size)).round() / 8 - 30
    logits[0, torch.linspace(0, size - 1, 8).long()] = torch.linspace(-3, 0, 8)
    logits = logits.repeat(len(settings), 1)

    def drawn(rows: Tensor, own: np.ndarray) -> list[Tensor]:
        probs = rows.new_empty(rows.shape)
        return [backend.draw(rows, own, backend.transfer.upload, probs).cpu(), probs.cpu()]

    tokens, probs = together = drawn(logits.to(backend.device, copy=True), settings)
    alone = drawn(_unaligned(logits[:1], backend), settings[len(samplers) :][:1])
    expected = torch.empty_like(logits)
    if not tokens.equal(reference.draw(logits, settings, SharedMemory().upload, expected)):
        raise UnsupportedModelError("its seeded draws differ from PyTorch's")
    if not torch.allclose(probs, expected, 1e-4, 1e-30):
        raise UnsupportedModelError("its probabilities differ from PyTorch's")
    if not _is_row(alone, together, len(samplers)):
        raise UnsupportedModelError("a row's draw changes with its company")


def _summary(backend: Backend, logits: Tensor, count: int) -> list[Tensor]:
    """The best ids and their logprobs, and then the numbers that `_moments` gives."""
    rows, best, ids = backend.summarise(logits, count)
    tempered = rows.at(_TEMPERATURE)
    moments = tempered.log_sums[:, 0], tempered.entropies(), tempered.variances()
    return [tensor.cpu() for tensor in (ids, rows.normalise(best), *moments)]


def _moments(logits: Tensor) -> Tensor:
    """[3, rows]: the best token's surprisal, and the mean and the variance of all tokens'."""
    surprisals = -(logits.double() / _TEMPERATURE).log_softmax(-1).clamp(min=-1000)
    probs = (-surprisals).exp()
    means = (probs * surprisals).sum(-1)
    return torch.stack([surprisals.amin(-1), means, (probs * surprisals**2).sum(-1) - means**2])


def _is_row(alone: list[Tensor], together: list[Tensor], row: int) -> bool:
    return all(one[0].equal(many[row]) for one, many in zip(alone, together, strict=True))


def _unaligned(row: Tensor, backend: Backend) -> Tensor:
    return torch.nn.functional.pad(row, (1, 0)).to(backend.device)[:, 1:]
