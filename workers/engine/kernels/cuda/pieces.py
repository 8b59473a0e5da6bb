"""Matrices as the linear kernel takes them: float16 pieces, and a power of two for each row.

A row is its scale times the sum of its pieces. Two pieces carry 22 bits of a float32. One holds a
16-bit weight exactly, unless it is over 2**31 times smaller than the largest of its row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 64  # columns that a tensor core sums at a time
_PACKED_AT_ONCE = 1 << 24  # numbers, which bounds the float32 copies


class Pieces(NamedTuple):
    numbers: Tensor  # float16 [..., rows, pieces, depth], padded with zeros to whole blocks
    scales: Tensor  # float32 [..., rows]


def padded(depth: int, block: int = BLOCK) -> int:
    return depth + -depth % block


def scales_for(rows: Tensor) -> Tensor:
    """float32 [..., depth] -> [..., 1]: what puts a row's largest magnitude in [2**14, 2**15)."""
    exponents = rows.abs().amax(-1, keepdim=True).view(torch.int32) >> 23 & 255
    return ((exponents - 14).clamp(min=1) << 23).view(torch.float32)


def pack(weights: Tensor) -> Pieces:
    """[groups, width, depth] of any float type, with any strides."""
    groups, width, depth = weights.shape
    count = 1 if weights.element_size() <= 2 else 2
    numbers = weights.new_zeros((groups, width, count, padded(depth)), dtype=torch.float16)
    pieces = Pieces(numbers, weights.new_empty((groups, width), dtype=torch.float32))
    write(pieces, 0, weights)
    return pieces


def write(pieces: Pieces, first: int, weights: Tensor) -> None:
    """Cuts weights [groups, rows, depth], perhaps on the host, into the rows from `first` on."""
    groups, width, depth = weights.shape
    numbers, scales = (part[:, first : first + width] for part in pieces)
    step = max(_PACKED_AT_ONCE // (groups * depth), 1)
    for start in range(0, width, step):
        rows = slice(start, start + step)
        scale = scales_for(wide := weights[:, rows].to(numbers.device).float())
        scales[:, rows], rest = scale[..., 0], wide / scale
        for piece in numbers[:, rows, :, :depth].unbind(2):
            rest -= piece.copy_(rest)
