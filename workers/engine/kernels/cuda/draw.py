"""Draws tokens without sorting the vocabulary. A seed gives other samples here than on a CPU."""

import numpy as np
import torch
import triton
from torch import Tensor

from logprobe_workers.engine.batch import SamplingArrays
from logprobe_workers.engine.kernels.cuda import head_kernels as kernels
from logprobe_workers.engine.kernels.distributions import best_tokens
from logprobe_workers.engine.kernels.interface import Array, Upload
from logprobe_workers.engine.kernels.reference.draw import kept_counts, temperatures

LARGEST_CHUNK = 4096
WARPS = 16


def draw(logits: Tensor, settings: SamplingArrays, upload: Upload) -> Tensor:
    rows, size = logits.shape
    before, after = temperatures(settings)
    with np.errstate(divide="ignore"):
        columns = [1 / before, 1 / (before * after), settings["top_p"], np.log(settings["min_p"])]
    top_k = kept_counts(settings, size)
    cut_rows = np.flatnonzero(top_k < size)
    numbers, keys, cut, counts = upload(
        [np.array(columns, np.float32).T, _noise_keys(settings), cut_rows, top_k[cut_rows, None]]
    )
    if len(cut_rows):
        part = logits[cut]
        best, ids = best_tokens(part, int(top_k[cut_rows].max()))
        best.masked_fill_(torch.arange(best.shape[1], device=best.device) >= counts, -torch.inf)
        logits[cut] = part.fill_(-torch.inf).scatter_(1, ids, best)
    tokens = torch.empty_like(keys)
    chunk = min(LARGEST_CHUNK, triton.next_power_of_2(size))
    kernels.draw[(rows,)](
        *(logits, logits.amax(-1), numbers.contiguous(), keys, tokens, logits.stride(0)),
        *(size, chunk),
        num_warps=WARPS,
    )
    return tokens


def _noise_keys(settings: SamplingArrays) -> Array:
    """Hashes each row's seed, sample and position with SplitMix64's finaliser."""
    keys = np.zeros(len(settings), np.uint64)
    for name in ("seed", "sample", "length"):
        keys += settings[name].astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
        keys ^= keys >> 31
    return keys.view(np.int64)
