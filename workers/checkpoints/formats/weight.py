"""What the formats have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class FormatError(Exception):
    """A checkpoint's tensors are not what its format needs. The message is a clause."""


@dataclass(frozen=True)
class QuantizedWeight:
    name: str  # that it would have in an unquantised checkpoint
    shape: tuple[int, ...]  # once it is dequantised
    parts: tuple[str, ...]  # the names of the stored tensors
    # Takes those tensors, in that order. The result is as exact as float32 can hold it.
    dequantize: Callable[..., Tensor]


def is_code(tensor: Tensor) -> bool:
    """Whether its type is too narrow to hold a weight without a scale."""
    return tensor.element_size() == 1 and tensor.dtype not in (torch.bool, torch.uint8)


def unpack_fp4(packed: Tensor) -> Tensor:
    """Bytes [..., n] -> float32 [..., 2n]. Each holds two E2M1 numbers, the low one first."""
    magnitudes = torch.tensor(_FP4_MAGNITUDES, device=packed.device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(values, values).flip(1)  # [256, 2]
    return pairs[packed.view(torch.uint8).int()].flatten(-2)


def decode_scales(scales: Tensor) -> Tensor:
    """Scales in float32. Plain bytes are E8M0, the powers of two of the MX formats."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
