"""The top-k, the log-sum-exp and the moments of each row of logits."""

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.distributions import UNDERFLOW, Distributions, best_tokens

_CPU_CACHE_BYTES = 2 << 20


def summarise(logits: Tensor, count: int) -> tuple[Distributions, Tensor, Tensor]:
    """The rows' distributions, and their `count` (at least 1) best logits with their ids."""
    best, ids = best_tokens(logits, count)
    peaks = best[:, :1]
    # torch's float32 log_softmax is biased by about 1.5e-5 a token; this sum is not.
    # On CPU a few rows at a time stay in cache between the three passes.
    rows = max(1, _CPU_CACHE_BYTES // logits[0].nbytes) if logits.is_cpu else len(logits)
    sums = [
        (part - peak).exp_().sum(-1, keepdim=True)
        for part, peak in zip(logits.split(rows), peaks.split(rows), strict=True)
    ]
    return Distributions(logits, peaks, torch.cat(sums).log_(), exponentiate), best, ids


def exponentiate(scores: Tensor) -> Tensor:
    finite = scores.clamp(min=UNDERFLOW)
    masses = scores.exp_().sum(-1)
    means = (scores * finite).sum(-1) / masses
    variances = finite.sub_(means[:, None]).square_().mul_(scores).sum(-1) / masses
    return torch.stack([masses.log_(), means, variances], dim=1)
