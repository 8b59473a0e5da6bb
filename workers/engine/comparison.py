"""The start-up comparison: a runner serves only if it gives the untouched model's numbers."""

from typing import Any

import numpy as np
import torch

from workers.engine.runner import Runner
from workers.engine.step import Segment

_LENGTH = 24
SLOTS_NEEDED = 3 * _LENGTH
# Root-mean-square error of the logprobs, as a share of their spread.
_TOLERANCE_FLOAT32 = 2e-3
_TOLERANCE_HALF = 0.1


class Comparison:
    """Three sequences: one cut into chunks, one that branches from it, and a stranger."""

    @torch.inference_mode()
    def __init__(self, model: Any, window: int) -> None:
        length = min(_LENGTH, window)
        size = min(model.get_input_embeddings().weight.shape[0], 2000)
        self._tokens = np.random.default_rng(0).integers(size, size=(3, length))
        self._slots = np.arange(3 * length)[::-1].reshape(3, length).copy()
        self._branch = length // 3
        self._tokens[1, : self._branch] = self._tokens[0, : self._branch]
        self._slots[1, : self._branch] = self._slots[0, : self._branch]
        self._tolerance = _TOLERANCE_FLOAT32 if model.dtype == torch.float32 else _TOLERANCE_HALF
        self._expected = torch.cat(
            [
                model(torch.as_tensor(row[None], device=model.device), use_cache=False).logits[0]
                for row in self._tokens
            ]
        ).float()

    @torch.inference_mode()
    def mismatch(self, runner: Runner) -> str | None:
        """How the runner's logprobs differ, if by more than float noise."""
        tokens, slots, half = self._tokens, self._slots, self._tokens.shape[1] // 2
        runner.forward([Segment(tokens[0, :half], slots[0, :half], 0)])
        runner.forward(
            [
                Segment(tokens[2], slots[2], 0),
                Segment(tokens[0], slots[0], half),
                Segment(tokens[1], slots[1], self._branch),
            ]
        )
        actual, expected = runner.logits(slots.ravel()), self._expected
        actual, expected = actual.log_softmax(-1), expected.log_softmax(-1)
        possible = expected > -1e4  # some models mask ids with a huge negative logit
        error = (actual - expected)[possible].square().mean().sqrt().item()
        if error <= self._tolerance * expected[possible].std().item():
            return None
        return f"its logprobs differ from eager transformers' by {error:.2g} at start-up"
