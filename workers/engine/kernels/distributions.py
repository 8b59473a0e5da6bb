"""Exact reductions of rows of logits. Ties always go to the lower id.

PyTorch's sums of floats and its transcendental functions round in ways that follow a tensor's
shape. They are left to the backend's `Exponentiate`, so that a row's numbers can be the same in any
company. All else here is exact, or one correctly rounded operation on each element.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

UNDERFLOW = -200.0  # a score whose exponential is 0 in float32
_BLOCK = 64

# Overwrites contiguous scores [rows, n], whose largest is 0 in each row, with their exponentials.
# Returns float32 [rows, 3]: the log of their sum, and the mean and the variance of the scores under
# their softmax.
Exponentiate = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Distributions:
    logits: Tensor  # [rows, vocabulary], float32
    peaks: Tensor  # [rows, 1], the largest logit
    log_sums: Tensor  # [rows, 1], log of the sum of exp((logit - peak) / temperature)
    exponentiate: Exponentiate
    temperature: float = 1.0

    def at(self, temperature: float) -> "Distributions":
        """The same rows at another temperature. The logits stay, and so do ranks and ties."""
        if temperature == self.temperature:
            return self
        tempered = replace(self, temperature=temperature)
        return replace(tempered, log_sums=tempered._moments[:, :1])

    def rows(self, rows: Tensor | slice) -> "Distributions":
        peaks, log_sums = self.peaks[rows], self.log_sums[rows]
        # On a CPU, indexing with a tensor is many times slower.
        logits = self.logits[rows] if isinstance(rows, slice) else self.logits.index_select(0, rows)
        return replace(self, logits=logits, peaks=peaks, log_sums=log_sums)

    def normalise(self, logits: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Logprobs for logits [rows, n]. Every logprob comes from here, so equal logits tie."""
        return _tempered(logits - self.peaks[rows], self.temperature) - self.log_sums[rows]

    def logprobs(self, ids: Tensor) -> Tensor:
        return self.normalise(self.logits.gather(1, ids))

    def entropies(self) -> Tensor:
        return self._moments[:, 0] - self._moments[:, 1]

    def variances(self) -> Tensor:
        """The variance of a sampled token's logprob, for each row."""
        return self._moments[:, 2].clamp(min=0)

    def log_mass(self, ids: Tensor) -> Tensor:
        """The log of the ids' total probability in each row, also where the terms underflow."""
        if not len(ids):
            return torch.full_like(self.peaks[:, 0], -torch.inf)
        logits = self.logits.index_select(1, ids)
        best = logits.amax(-1, keepdim=True)
        finite_best = best.clamp(min=torch.finfo(best.dtype).min)  # -inf less -inf is NaN
        log_sums = self.exponentiate(self._scores(logits, finite_best))[:, 0]
        return (self.normalise(best)[:, 0] + log_sums).clamp_(max=0)

    def nucleus(self, mass: float) -> tuple[Tensor, Tensor]:
        """How many of each row's best tokens it takes to reach `mass`, and the mass they hold."""
        ordered = self._scores(sort_descending(self.logits), self.peaks)
        return nucleus(
            ordered, torch.full_like(self.peaks, mass, dtype=torch.float64), self.exponentiate
        )

    def ranks(self, ids: Tensor) -> Tensor:
        """The ranks of ids [rows, n], from 1."""
        positions = torch.arange(self.logits.shape[1], device=ids.device)
        if ids.shape[1] > 32:  # one sort is then cheaper than a pass for each id
            order = (self.logits + 0.0).argsort(dim=-1, descending=True, stable=True)
            places = torch.empty_like(order).scatter_(1, order, positions.expand_as(order))
            return places.gather(1, ids) + 1
        ranks = []
        for column in ids.split(1, dim=1):
            logit = self.logits.gather(1, column)
            ahead = (self.logits > logit) | ((self.logits == logit) & (positions < column))
            ranks.append(ahead.sum(-1, dtype=torch.int32) + 1)
        return torch.stack(ranks, dim=1)

    @cached_property
    def _moments(self) -> Tensor:
        return self.exponentiate(self._scores(self.logits, self.peaks))

    def _scores(self, logits: Tensor, peaks: Tensor) -> Tensor:
        return _tempered(logits - peaks, self.temperature).contiguous()


def _tempered(gaps: Tensor, temperature: float) -> Tensor:
    if temperature < 1e-30:  # float32 would round it, or its reciprocal, away
        return (gaps.double() / max(temperature, 1e-100)).float()
    return gaps if temperature == 1 else gaps.div_(temperature)


def best_tokens(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest scores of each row and their ids, best first."""
    rows, size = scores.shape
    count, blocks = min(count, size), size // _BLOCK

    def ids(start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=scores.device).expand(rows, -1)

    if not count:
        return scores.new_empty((rows, 0)), ids(0, 0)
    if 4 * count > blocks:
        return _best(scores, ids(0, size), count)
    # The best tokens lie in the blocks with the best maxima, and maxima are cheap to find.
    maxima = scores[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(-1)
    _, best_blocks = _best(maxima, ids(0, blocks), count)
    in_blocks = (best_blocks[..., None] * _BLOCK + ids(0, _BLOCK)[:, None]).flatten(1)
    candidates = torch.cat([in_blocks, ids(blocks * _BLOCK, size)], dim=1)
    return _best(scores.gather(1, candidates), candidates, count)


def _best(scores: Tensor, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # topk leaves the order of ties open, so it gets unique integer keys: the float's bits, made
    # to sort as the float does, above the id. Adding 0.0 turns -0.0 into 0.0.
    bits = (scores + 0.0).view(torch.int32)
    keys = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32) - ids
    places = keys.topk(count, dim=-1).indices
    return scores.gather(1, places), ids.gather(1, places)


def sort_descending(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # numpy's vectorised sort is many times faster than torch's
        return torch.from_numpy(np.sort(scores.numpy(), axis=-1)).flip(-1)
    return scores.sort(dim=-1, descending=True).values


def nucleus(
    ordered: Tensor, mass: Tensor, exponentiate: Callable[[Tensor], object]
) -> tuple[Tensor, Tensor]:
    """How many of the scores [rows, n], descending from 0, it takes to reach `mass` [rows, 1] of
    their softmax, and the mass that they hold. Overwrites the scores."""
    possible = (ordered > -torch.inf).sum(-1, keepdim=True)
    exponentiate(ordered)
    # Summed in fixed point, where the order of the additions cannot matter.
    one = 2.0 ** (63 - ordered.shape[1].bit_length())
    cumulative = ordered.mul_(one).long().cumsum_(-1).double()
    cumulative /= cumulative[:, -1:].clone()
    reached = torch.searchsorted(cumulative, mass) + 1
    sizes = torch.where(mass >= 1, possible, torch.minimum(reached, possible)).clamp_(min=1)
    return sizes, cumulative.gather(1, sizes - 1)
