"""Min-K% (Shi et al. 2024) and Min-K%++ (Zhang et al. 2025), for membership inference."""

import numpy as np
from numpy.typing import NDArray

from logprobe.aliases import Json
from logprobe.scoring.columns import Columns

_LEAST_VARIANCE = float(np.finfo(np.float32).tiny)  # a certain model's underflows


def min_k_scores(parts: list[Columns], share: float | None) -> Json:
    """Returns both scores of the parts' tokens together, or nothing without a `share`."""
    if share is None:
        return {}
    logprobs, entropy, variance = (
        np.concatenate([part[name] for part in parts], dtype=np.float64)
        for name in ("logprobs", "entropy", "variance")
    )
    # The mean logprob under the model's own distribution is minus its entropy.
    standardized = (logprobs + entropy) / np.sqrt(np.maximum(variance, _LEAST_VARIANCE))
    count = max(1, int(len(logprobs) * share))  # rounded down, as by the papers' authors
    return {
        "min_k": _mean_of_lowest(logprobs, count),
        "min_k_plus_plus": _mean_of_lowest(standardized, count),
    }


def _mean_of_lowest(values: NDArray[np.float64], count: int) -> float:
    return float(np.sort(values)[:count].mean())
