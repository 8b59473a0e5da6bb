"""The inputs of start-up's checks."""

import torch
from torch import Tensor


def normal(*shape: int) -> Tensor:
    """Standard normal values on the CPU. The shape seeds them, so every start checks the same."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
