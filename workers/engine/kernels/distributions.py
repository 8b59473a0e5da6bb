"""Exact reductions of rows of logits. Ties always go to the lower id."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

_BLOCK = 64
_UNDERFLOW = -200.0  # a logprob whose probability is 0 in float32
_CPU_CACHE_BYTES = 2 << 20


@dataclass(frozen=True)
class Distributions:
    logits: Tensor  # [rows, vocabulary], float32
    peaks: Tensor  # [rows, 1], the largest logit
    log_sums: Tensor  # [rows, 1], log of the sum of exp((logit - peak) / temperature)
    temperature: float = 1.0

    @classmethod
    def of(cls, logits: Tensor, peaks: Tensor, temperature: float = 1.0) -> "Distributions":
        # torch's float32 log_softmax is biased by about 1.5e-5 a token; this sum is not.
        # On CPU a few rows at a time stay in cache between the three passes.
        rows = max(1, _CPU_CACHE_BYTES // logits[0].nbytes) if logits.is_cpu else len(logits)
        sums = [
            _tempered(part - peak, temperature).exp_().sum(-1, keepdim=True)
            for part, peak in zip(logits.split(rows), peaks.split(rows), strict=True)
        ]
        return cls(logits, peaks, torch.cat(sums).log_(), temperature)

    def at(self, temperature: float) -> "Distributions":
        """The same rows at another temperature. The logits stay, and so do ranks and ties."""
        is_same = temperature == self.temperature
        return self if is_same else Distributions.of(self.logits, self.peaks, temperature)

    def rows(self, rows: Tensor) -> "Distributions":
        peaks, log_sums = self.peaks[rows], self.log_sums[rows]
        return replace(self, logits=self.logits[rows], peaks=peaks, log_sums=log_sums)

    def normalise(self, logits: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Logprobs for logits [rows, n]. Every logprob comes from here, so equal logits tie."""
        return _tempered(logits - self.peaks[rows], self.temperature) - self.log_sums[rows]

    def logprobs(self, ids: Tensor) -> Tensor:
        return self.normalise(self.logits.gather(1, ids))

    def entropies(self) -> Tensor:
        entropies: Tensor = torch.special.entr(self.normalise(self.logits).exp_()).sum(-1)
        return entropies

    def variances(self) -> Tensor:
        """The variance of a sampled token's logprob, for each row."""
        logprobs = self.normalise(self.logits).clamp_(min=_UNDERFLOW)
        probs = logprobs.exp()
        logprobs -= (probs * logprobs).sum(-1, keepdim=True)
        return logprobs.square_().mul_(probs).sum(-1)

    def log_mass(self, ids: Tensor) -> Tensor:
        """The log of the ids' total probability in each row, also where the terms underflow."""
        return self.normalise(self.logits.index_select(1, ids)).logsumexp(-1).clamp_(max=0)

    def sorted(self) -> Tensor:
        """Descending scores whose softmax is each row's distribution."""
        ordered = sort_descending(self.logits)
        if self.temperature == 1:
            return ordered
        return _tempered(ordered - self.peaks, self.temperature)

    def ranks(self, ids: Tensor) -> Tensor:
        """The ranks of ids [rows, n], from 1."""
        positions = torch.arange(self.logits.shape[1], device=ids.device)
        if ids.shape[1] > 32:  # one sort is then cheaper than a pass for each id
            order = self.logits.argsort(dim=-1, descending=True, stable=True)
            places = torch.empty_like(order).scatter_(1, order, positions.expand_as(order))
            return places.gather(1, ids) + 1
        ranks = []
        for column in ids.split(1, dim=1):
            logit = self.logits.gather(1, column)
            ahead = (self.logits > logit) | ((self.logits == logit) & (positions < column))
            ranks.append(ahead.sum(-1, dtype=torch.int32) + 1)
        return torch.stack(ranks, dim=1)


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


def nucleus(ordered: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    """How many of the descending scores [rows, n] it takes to reach `mass` [rows, 1] of their
    softmax, and the mass that they hold. Summed in float64: a nucleus can be long."""
    cumulative = (ordered.double() - ordered[:, :1]).exp_().cumsum_(-1)
    cumulative /= cumulative[:, -1:].clone()
    possible = (ordered > -torch.inf).sum(-1, keepdim=True)
    reached = (cumulative < mass).sum(-1, keepdim=True) + 1
    sizes = torch.where(mass >= 1, possible, torch.minimum(reached, possible)).clamp_(min=1)
    return sizes, cumulative.gather(1, sizes - 1)
