"""The start-up comparison: a runner serves only if it gives the untouched model's numbers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from workers.engine.runners.runner import Runner
from workers.engine.scheduling.step import Segment

_LENGTH = 24
_DECODED = 2
SLOTS_NEEDED = 4 * _LENGTH
# Root-mean-square error of the logprobs, as a share of their spread.
_TOLERANCE_FLOAT32 = 2e-3
_TOLERANCE_HALF = 0.1


class Comparison:
    """Three sequences: one cut into chunks, one that branches from it, and a stranger. Their last
    tokens come one at a time, as in generation."""

    @torch.inference_mode()
    def __init__(self, model: Any, window: int) -> None:
        length = min(_LENGTH, window)
        size = min(model.config.get_text_config().vocab_size, 2000)
        self._tokens = np.random.default_rng(0).integers(size, size=(3, length))
        self._slots = np.arange(3 * length)[::-1].reshape(3, length).copy()
        self._branch = max(1, length // 3)
        self._tokens[1, : self._branch] = self._tokens[0, : self._branch]
        self._slots[1, : self._branch] = self._slots[0, : self._branch]
        self._tolerance = _TOLERANCE_FLOAT32 if model.dtype == torch.float32 else _TOLERANCE_HALF
        self._expected = torch.stack(
            [
                model(torch.as_tensor(row[None], device=model.device), use_cache=False).logits[0]
                for row in self._tokens
            ]
        ).float()  # [sequences, length, vocabulary]

    @property
    def is_finite(self) -> bool:
        return bool(self._expected.logsumexp(-1).isfinite().all())

    @property
    def is_causal(self) -> bool:
        """Whether a common prefix got the same logprobs, whatever followed it."""
        first, second = self._expected[:2, : self._branch]
        return self._excess_error(first, second) is None

    @torch.inference_mode()
    def mismatch(self, runner: Runner) -> str | None:
        """How the runner's logprobs differ, if by more than float noise."""
        length = self._tokens.shape[1]
        half, prompt = max(1, length // 2), max(length - _DECODED, length // 2 + 1)
        steps = [
            [(0, 0, half)],
            [(2, 0, prompt), (0, half, prompt), (1, self._branch, prompt)],
            *([(row, end, end + 1) for row in range(3)] for end in range(prompt, length)),
        ]
        for step in steps:
            runner.forward(
                [
                    Segment(self._tokens[row, :end], self._slots[row, :end], start)
                    for row, start, end in step
                ]
            )
        actual = runner.logits(self._slots.ravel()).view_as(self._expected)
        # The few decoded positions are also judged apart, or the others would hide their error.
        for start in (0, min(prompt, length - 1)):
            error = self._excess_error(actual[:, start:], self._expected[:, start:])
            if error is not None:
                return f"its logprobs differ from eager transformers' by {error:.2g} at start-up"
        return None

    def _excess_error(self, actual: Tensor, expected: Tensor) -> float | None:
        actual, expected = actual.log_softmax(-1), expected.log_softmax(-1)
        possible = expected > -1e4  # some models mask ids with a huge negative logit
        error = (actual - expected)[possible].square().mean().sqrt().item()
        return None if error <= self._tolerance * expected[possible].std().item() else error
