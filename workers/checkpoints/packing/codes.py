"""Small codes: the numbers that they stand for, and how a row of them is held as a string of bits.

Code `i` of a row has the bits from `i * bits` on, counted from the lowest bit of the first 32-bit
word. So a block of 32 codes is `bits` whole words.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

BLOCK = 32  # codes

TABLES = {
    "e2m1": (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6),
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


@dataclass(frozen=True)
class Encoding:
    """An integer stands for itself less `zero`, which is 0 or a power of two. The 4-bit codes of
    `TABLES` stand for their entries, and e4m3 is FP8, whose two codes for NaN must not occur."""

    bits: int  # at most 8
    kind: Literal["integer", "e2m1", "iq4", "e4m3"] = "integer"
    zero: int = 0

    def values(self, words: Tensor) -> Tensor:
        """int32 [rows, blocks * bits] -> a new float32 [rows, blocks * BLOCK]"""
        if self.kind in TABLES:
            pairs = _pairs(self.kind, words.device)
            return pairs.take(words.view(torch.uint8).long()).view(torch.float32)
        codes = unpack_codes(words, self.bits)
        if self.kind == "e4m3":
            return codes.view(torch.float8_e4m3fn).float()
        return codes.float().sub_(self.zero) if self.zero else codes.float()


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [rows, depth] -> int32 [rows, blocks * bits]. The last block is filled with zeros."""
    padded = codes.new_zeros((len(codes), codes.shape[1] + -codes.shape[1] % BLOCK))
    padded[:, : codes.shape[1]] = codes
    if bits == 8:
        return padded.view(torch.int32)
    if bits == 4:
        pairs = padded.view(torch.int16)
        return pairs.bitwise_or_(pairs >> 4).byte().view(torch.int32)
    eights = padded.view(torch.int64)
    for width in (8, 16, 32):  # neighbouring fields of that width move together
        used, mask = _fields(bits, width)
        eights = eights & mask | (eights >> width & mask) << used
    string: Tensor = eights.view(torch.uint8).unflatten(1, (-1, 8))[..., :bits]
    return string.flatten(1).contiguous().view(torch.int32)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, blocks * bits] -> uint8 [rows, blocks * BLOCK]"""
    if bits == 8:
        return words.view(torch.uint8)
    if bits == 4:
        eights = words.long()
    else:
        string = words.view(torch.uint8).unflatten(1, (-1, bits))
        eights = torch.nn.functional.pad(string, (0, 8 - bits)).flatten(1).view(torch.int64)
    for width in (32, 16, 8):
        used, mask = _fields(bits, width)
        upper = (eights >> used).bitwise_and_(mask).bitwise_left_shift_(width)
        eights.bitwise_and_(mask).bitwise_or_(upper)
    return eights.view(torch.uint8)


@cache
def _pairs(kind: str, device: torch.device) -> Tensor:
    """int64 [256]: a byte's two float32 numbers. It is kept, since sending it waits for a GPU."""
    table = torch.tensor(TABLES[kind], dtype=torch.float32, device=device)
    return torch.cartesian_prod(table, table).flip(1).view(torch.int64)[:, 0]


def _fields(bits: int, width: int) -> tuple[int, int]:
    """How many bits the codes of a field take, and those bits of every other field of an int64."""
    used = bits * width // 8
    return used, sum((1 << used) - 1 << first for first in range(0, 64, 2 * width))
