"""A float32 product with 16-bit or packed weights, which are widened a block at a time."""

import torch
from torch import Tensor

_CPU_BLOCK = 1 << 20  # weights, which then stay in the cache
_DEVICE_BLOCK = 1 << 26


def product(rows: Tensor, weight: Tensor, precision: torch.dtype) -> Tensor:
    """[rows, depth] and [width, depth] -> [rows, width]. It is exact in either precision."""
    block = max(1, (_CPU_BLOCK if rows.is_cpu else _DEVICE_BLOCK) // weight.shape[1])
    parts = [rows @ part.float().T for part in weight.split(block)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
