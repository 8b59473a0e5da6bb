"""What the formats have in common."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from logprobe_workers.checkpoints.packing.tensor import PackedTensor
from logprobe_workers.checkpoints.packing.weights import PackedWeights

Piece = PackedWeights | Tensor  # some rows of a weight

_WEIGHTS_AT_ONCE = 1 << 20  # so few that their temporaries stay in the CPU's cache
_WIDER_FACTORS = {
    torch.float8_e8m0fnu: torch.bfloat16,
    torch.float8_e4m3fn: torch.float16,
    torch.float8_e5m2: torch.float16,
    torch.float64: torch.float32,
}


class FormatError(Exception):
    """A checkpoint's tensors are not what its format needs. The message is a clause."""


@dataclass(frozen=True)
class Weight:
    """A tensor of an unquantised checkpoint, which is not yet read."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # on the host; a `PackedTensor`, or as exact as float32 can be
    stored_bytes: int
    parts: tuple[str, ...] = ()  # the names of the stored tensors that it stands for
    is_quantized: bool = True
    widened_for: str | None = None  # what keeps a quantised weight from being packed

    def transposed(self) -> "Weight":
        *stack, rows, columns = self.shape
        return replace(self, shape=(*stack, columns, rows), read=lambda: self.read().mT)

    def least_bytes(self, precision: torch.dtype) -> int:
        """The memory that it takes. float32 may hold values that fit 16 bits."""
        if self.widened_for:
            return math.prod(self.shape) * precision.itemsize
        return min(self.stored_bytes, 2 * math.prod(self.shape))


def row_ranges(rows: int, depth: int) -> Iterator[slice]:
    """Cuts a weight's rows into the pieces in which it is converted."""
    step = max(1, _WEIGHTS_AT_ONCE // depth)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def assemble(rows: int, pieces: Iterable[tuple[slice | Tensor, Piece]]) -> Tensor:
    """[rows, depth], from pieces of one layout or type, each with its place among the rows."""

    def for_all_rows(values: Tensor) -> Tensor:
        return values.new_empty(rows, *values.shape[1:])

    def tensors(piece: Piece) -> list[Tensor]:
        return [piece] if isinstance(piece, Tensor) else piece.row_tensors

    whole: Piece | None = None
    for place, piece in pieces:
        if whole is None:
            whole = for_all_rows(piece) if isinstance(piece, Tensor) else piece.map(for_all_rows)
        for target, source in zip(tensors(whole), tensors(piece), strict=True):
            target[place] = source
    assert whole is not None
    return whole if isinstance(whole, Tensor) else PackedTensor(whole)


def as_factor_type(scales: Tensor) -> Tensor:
    """The same scales in a type that packed weights may have. Plain bytes are E8M0, the powers of
    two of the MX formats."""
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    return scales.to(_WIDER_FACTORS.get(scales.dtype, scales.dtype))


def is_code(tensor: Tensor) -> bool:
    """Whether its type is too narrow to hold a weight without a scale."""
    return tensor.element_size() == 1 and tensor.dtype not in (torch.bool, torch.uint8)
