"""Finds the narrowest type that holds a weight without loss."""

import torch
from torch import Tensor

_SAMPLE = 1024


def narrowest(weight: Tensor) -> Tensor:
    """The weight in 16 bits if that changes none of its values, and otherwise in float32."""
    if weight.itemsize == 2 and weight.numel():
        return weight
    weight = weight.float()
    for dtype in () if weight.is_meta or not weight.numel() else (torch.bfloat16, torch.float16):
        # Most float32 weights show in their first values that they do not fit.
        sample = weight[(0,) * (weight.ndim - 1)][:_SAMPLE]
        if sample.to(dtype).float().equal(sample) and (narrow := weight.to(dtype)).float().equal(
            weight
        ):
            return narrow
    return weight
