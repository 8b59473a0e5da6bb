"""The checks that the kernels after the logits must pass at start-up."""

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import SETTINGS
from logprobe_workers.engine.kernels.interface import Backend
from logprobe_workers.engine.kernels.reference import draw as reference
from logprobe_workers.engine.kernels.reference.transfer import SharedMemory
from logprobe_workers.engine.runners.runner import Runner, UnsupportedModelError

_DRAWS = 24  # for each of the settings
# Temperature, top-p, min-p, top-k, and whether the temperature comes last.
_SAMPLERS = ((1, 1, 0, 0, 0), (0.7, 0.8, 0, 0, 0), (2, 0.9, 0.2, 5, 1), (0, 1, 0, 0, 0))


def check_summary(backend: Backend, runner: Runner) -> None:
    logits = 3 * _normal(3, runner.vocab_size) - 50
    logits[1] = logits[1].round()  # ties
    logits[2, 3:] = -torch.inf
    rows, best, ids = backend.summarise(logits.to(backend.device), 5)
    expected = logits.double().log_softmax(-1).sort(descending=True, stable=True)
    is_close = torch.allclose(rows.normalise(best).cpu().double(), expected.values[:, :5], 0, 1e-5)
    if not (is_close and torch.equal(ids.cpu(), expected.indices[:, :5])):
        raise UnsupportedModelError("its best tokens or their logprobs differ from PyTorch's")


def check_draw(backend: Backend, runner: Runner, same_as_reference: bool = False) -> None:
    """Checks draws among a few likely tokens that lie far apart. Fixed seeds fix the verdict."""
    settings = np.zeros(len(_SAMPLERS) * _DRAWS, SETTINGS)
    names = ["temperature", "top_p", "min_p", "top_k", "temperature_last"]
    settings[names] = [sampler for sampler in _SAMPLERS for _ in range(_DRAWS)]
    settings["seed"] = np.random.default_rng(0).integers(2**64, size=len(settings), dtype=np.uint64)
    settings["sample"], settings["length"] = 1, np.arange(len(settings))
    logits = _normal(1, runner.vocab_size) - 20
    logits[0, torch.linspace(0, runner.vocab_size - 1, 8).long()] = torch.linspace(-3, 0, 8)
    logits = logits.expand(len(settings), -1)
    on_device = logits.to(backend.device).clone()
    tokens = backend.draw(on_device, settings, backend.transfer.upload).cpu()
    upload = SharedMemory().upload
    probs = reference.probabilities(logits.clone(), settings, upload)
    # The draws' total surprisal must be within four standard deviations of the entropy.
    surprisal, terms = -probs.gather(1, tokens[:, None]).log(), torch.special.entr(probs)
    variance = ((terms * -probs.clamp(1e-30).log()).sum(-1) - terms.sum(-1) ** 2).sum()
    if not (surprisal.sum() - terms.sum()).abs() <= 4 * variance.sqrt():
        raise UnsupportedModelError("its draws do not follow the distribution")
    if same_as_reference and not tokens.equal(reference.draw(logits.clone(), settings, upload)):
        raise UnsupportedModelError("its seeded draws differ from PyTorch's")


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
