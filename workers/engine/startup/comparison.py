"""The start-up comparison: a runner serves only if it gives eager transformers' numbers.

The reference is the same weights in float32 arithmetic, in either precision.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import NO_STATE, PROBE_TOKEN, Feed, Segment, StateMoves
from logprobe_workers.engine.pools import Pools
from logprobe_workers.engine.runners.architecture import rope_switch
from logprobe_workers.engine.runners.runner import ModelRunner, Runner
from logprobe_workers.engine.runners.stored_weights import has_packed_weights

_LENGTH = 24
_DECODED = 2
_LOGITS_AT_ONCE = 1 << 19
# Root-mean-square error of the logprobs, as a share of their spread.
_TOLERANCE_FLOAT32 = 2e-3
_TOLERANCE_HALF = 0.1
_TIMES_PYTORCHS_ERROR = 2


class Comparison:
    """Scores three sequences: one prefilled in chunks, one that branches from it, and an unrelated
    one, which lies beyond a LongRoPE switch. Their last tokens are decoded one at a time."""

    @torch.inference_mode()
    def __init__(self, model: Any, window: int) -> None:
        length, self._window = min(_LENGTH, window), window
        self._switch = rope_switch(model.config.get_text_config(), window)
        size = min(model.config.get_text_config().vocab_size, 2000)
        self._tokens = np.random.default_rng(0).integers(size, size=(3, length))
        self._tokens[0, 0] = PROBE_TOKEN
        self._slots = np.arange(3 * length)[::-1].reshape(3, length).copy()
        self._branch, self._prompt = max(1, length // 3), max(length - _DECODED, length // 2 + 1)
        self._tokens[1, : self._branch] = self._tokens[0, : self._branch]
        self._slots[1, : self._branch] = self._slots[0, : self._branch]
        self._half_tolerance = _TOLERANCE_HALF
        self._expected = self._eager(model)  # [sequences, length, vocabulary]

    @property
    def is_finite(self) -> bool:
        return bool(self._expected.logsumexp(-1).isfinite().all())

    @property
    def is_causal(self) -> bool:
        """Whether a common prefix got the same logprobs, whatever followed it."""
        first, second = self._expected[:2, : self._branch]
        return _relative_error(first, second) <= _TOLERANCE_FLOAT32

    def pools(self, runner: ModelRunner) -> Pools:
        """Pools that are just large enough for `mismatch`."""
        return Pools(4 * _LENGTH, 8, self._window, states=12 if runner.costs.state else 0)

    def feeds(self) -> list[Feed]:
        """Two prefill steps, and then the decode steps."""
        length = self._tokens.shape[1]
        half, prompt = max(1, length // 2), self._prompt
        steps = [
            [(0, 0, half)],
            [(2, 0, prompt), (0, half, prompt), (1, self._branch, prompt)],
            *([(row, end, end + 1) for row in range(3)] for end in range(prompt, length)),
        ]
        states: dict[int, int] = {}
        return [self._feed(step, states) for step in steps]

    def allow_for_rounding(self, runner: Runner) -> None:
        """Learns from a runner on PyTorch's operations what 16-bit keys and values cost this model.
        Some, such as pythia-70m, have keys so large that it is more than the usual tolerance."""
        noise = max(self._relative_errors(runner))
        self._half_tolerance = max(_TOLERANCE_HALF, _TIMES_PYTORCHS_ERROR * noise)

    def mismatch(self, runner: Runner) -> str | None:
        """How the runner's logprobs differ, if by more than float noise."""
        is_exact = runner.backend.precision == torch.float32
        for error in self._relative_errors(runner):
            if not error <= (_TOLERANCE_FLOAT32 if is_exact else self._half_tolerance):
                return f"its logprobs differ from eager transformers' by {error:.1%} at start-up"
        return None

    @torch.inference_mode()
    def _relative_errors(self, runner: Runner) -> list[float]:
        """The error of all positions, and of the few decoded ones, which the others would hide."""
        length, expected = self._tokens.shape[1], self._expected
        actual = self._logits(runner, self.feeds())
        if self._switch is not None and runner.traits.rope_switch is None:
            # This runner goes by a sequence's true length, so the third is not long for it.
            actual = torch.cat([actual[:2], expected[2:]])
        starts = 0, min(self._prompt, length - 1)
        return [_relative_error(actual[:, start:], expected[:, start:]) for start in starts]

    @torch.inference_mode()
    def has_same_bits(self, runner: Runner) -> bool:
        """Whether one step for everything gives the very logits of chunks and decoding."""
        length = self._tokens.shape[1]
        at_once = self._feed([(2, 0, length), (0, 0, length), (1, self._branch, length)], {})
        return torch.equal(self._logits(runner, self.feeds()), self._logits(runner, [at_once]))

    def _logits(self, runner: Runner, feeds: list[Feed]) -> Tensor:
        for feed in feeds:
            runner.forward(feed)
        [slots] = runner.backend.transfer.upload([self._slots.ravel()])
        return runner.logits(slots).reshape_as(self._expected)

    def _feed(self, step: list[tuple[int, int, int]], states: dict[int, int]) -> Feed:
        """A step of (sequence, start, end). `states` numbers the saved recurrent states by slot."""
        segments = [Segment(self._slots[row, :end], start) for row, start, end in step]
        tokens = np.concatenate([self._tokens[row, start:end] for row, start, end in step])
        feed = Feed.of(segments, tokens)
        for slot in (self._slots[0, self._branch - 1], *(part.slots[-1] for part in segments)):
            states.setdefault(slot, len(states))
        sources = [states[self._slots[row, at - 1]] if at else NO_STATE for row, at, _ in step]
        saves = [states.get(slot, NO_STATE) for slot in feed.slots]
        all_are_long = self._switch is not None and self._switch < self._tokens.shape[1]
        is_long = np.array([row == 2 or all_are_long for row, _, _ in step])
        return replace(feed, states=StateMoves(np.array(sources), np.array(saves)), is_long=is_long)

    def _eager(self, model: Any) -> Tensor:
        rows = [torch.as_tensor(row[None], device=model.device) for row in self._tokens]
        # Unpacking the weights takes most of a pass, so packed ones get one pass for all.
        batches = [torch.cat(rows)] if has_packed_weights(model) else rows
        logits = [own for batch in batches for own in model(batch, use_cache=False).logits]
        if self._switch is not None:  # one more token, far out, makes it a long sequence
            ids = torch.cat([rows[2], rows[2][:, :1]], dim=1)
            places = torch.arange(ids.shape[1], device=model.device)[None]
            places[0, -1] = max(self._switch, ids.shape[1] - 1)
            output = model(ids, torch.ones_like(ids), position_ids=places, use_cache=False)
            logits[2] = output.logits[0, :-1]
        return torch.stack(logits).float()


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """The root-mean-square error of the logprobs, as a share of their spread. It takes a few
    positions at a time, since a large vocabulary's temporaries could outweigh a small model."""
    errors, sums = [], torch.zeros(3, dtype=torch.float64, device="cpu")
    step = max(1, _LOGITS_AT_ONCE // expected[..., 0, :].numel())
    for own, meant in zip(actual.split(step, -2), expected.split(step, -2), strict=True):
        errors.append(_errors(own, meant).flatten())
        logprobs = meant.log_softmax(-1)
        possible = _is_possible(logprobs)
        values = torch.where(possible, logprobs, 0).cpu().double()
        sums += torch.stack([possible.sum().cpu(), values.sum(), values.square().sum()])
    count, total, squares = sums.tolist()
    spread = math.sqrt(max(squares - total * total / count, 0) / max(count - 1, 1)) if count else 0
    error = torch.cat(errors).square().mean().sqrt().item()
    return error and error / max(spread, 1e-30)


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    """The root-mean-square error of the logprobs at each position."""
    actual, expected = actual.log_softmax(-1), expected.log_softmax(-1)
    possible = _is_possible(expected)
    squares = torch.where(possible, actual - expected, 0).square()
    return (squares.sum(-1) / possible.sum(-1)).sqrt()


def _is_possible(logprobs: Tensor) -> Tensor:
    return logprobs > -1e4  # some models mask ids with a huge negative logit
