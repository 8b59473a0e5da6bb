"""The top-k and log-sum-exp of each row of logits."""

from torch import Tensor

from logprobe_workers.engine.kernels.distributions import Distributions, best_tokens


def summarise(logits: Tensor, count: int) -> tuple[Distributions, Tensor, Tensor]:
    """The rows' distributions, and their `count` (at least 1) best logits with their ids."""
    best, ids = best_tokens(logits, count)
    return Distributions.of(logits, best[:, :1]), best, ids
