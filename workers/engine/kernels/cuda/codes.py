"""Quantised matrices as the linear kernel takes them: still packed, and arranged for its loads.

Neighbouring rows' data are neighbours in memory, so a tile reads whole runs of it. Codes are split
into planes of 8, 4, 2 and 1 bits. A plane is held in vectors of eight 16-bit lanes: column `c` is
in lane `c % 8`, above the earlier columns of that lane. A tensor core wants the columns in just
that way, two lanes to a thread, so no code has to pass between threads. A block's single bits fill
only half a vector, so their lanes are bytes.
"""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from logprobe_workers.checkpoints.packing.codes import unpack_codes
from logprobe_workers.checkpoints.packing.weights import WHOLE_ROW, Factor, PackedWeights
from logprobe_workers.engine.kernels.cuda.pieces import BLOCK, Pieces, pack, padded
from logprobe_workers.engine.kernels.program import Matrix, packed_rows

VECTOR = 4  # 32-bit words
_LANES = 8
_UNPACKED_AT_ONCE = 1 << 24  # codes


@dataclass(frozen=True)
class Plane:
    """Some bits of each code."""

    first: int  # among a row's vectors
    bits: int
    lowest: int  # of the code's bits
    reach: int  # the columns of a vector


@dataclass(frozen=True)
class Field:
    """A factor's values, as many to a 32-bit word as fit: Triton prefetches no smaller loads."""

    first: int  # among a row's words
    bits: int
    kind: str  # the name of their type
    span: int
    reach: int  # the columns of a word


@dataclass(frozen=True)
class Arrangement:
    """All that a kernel is compiled for."""

    kind: str  # of the encoding
    zero: int  # what is taken from an integer code
    span: int  # columns of a block that share all their factors
    vectors: int  # of a row
    words: int  # of a row's factors
    planes: tuple[Plane, ...]
    fields: tuple[Field, ...]  # the scales, and then the offsets or one of zero points
    scales: int
    has_zero_points: bool  # which are taken from the codes too

    @property
    def has_offsets(self) -> bool:
        return len(self.fields) > self.scales and not self.has_zero_points


class Codes(NamedTuple):
    vectors: Tensor  # int32 [groups, vectors, width, VECTOR]
    factors: Tensor  # int32 [groups, words, width]
    order: Tensor | None  # as in `Matrix`
    arrangement: Arrangement
    depth: int


def lay_out(matrix: Matrix) -> Pieces | Codes:
    """Takes the matrix's weights."""
    if matrix.layout is None:
        return pack(matrix.take())
    weights, (groups, width, depth) = packed_rows(matrix.take()), matrix.shape
    encoding, zero_points = weights.encoding, zero_points_of(weights)
    offsets = () if zero_points else weights.offsets
    planes, vectors = _planes(weights, groups, width)
    factors = weights.scales + offsets + zero_points
    fields, words = _fields(factors, depth)
    # Codes that are all positive would give large sums, which the offsets then have to cancel.
    zero = 1 << encoding.bits - 1 if offsets and encoding.kind == "integer" else encoding.zero
    arrangement = Arrangement(
        kind=encoding.kind,
        zero=zero,
        span=gcd(BLOCK, *(factor.span for factor in factors)),
        vectors=vectors.shape[1],
        words=words.shape[1],
        planes=planes,
        fields=fields,
        scales=len(weights.scales),
        has_zero_points=bool(zero_points),
    )
    words = words.unflatten(0, (groups, width)).mT.contiguous()
    order = None if matrix.order is None else matrix.order.contiguous()
    return Codes(vectors, words, order, arrangement, depth)


def zero_points_of(weights: PackedWeights) -> tuple[Factor, ...]:
    """The last factor of the offsets, if it has small integers and the others are the scales."""
    if weights.encoding.kind != "integer" or len(weights.offsets) != len(weights.scales) + 1:
        return ()
    *others, last = weights.offsets
    are_scales = all(
        own.span == scale.span and own.values.equal(scale.values)
        for own, scale in zip(others, weights.scales, strict=True)
    )
    points = last.values.float()  # a whole word needs no shift
    # A code less such a number is still exact in float16.
    are_small_integers = points.equal(points.round().clamp_(-1024, 1024))
    return (Factor(points, last.span),) if are_scales and are_small_integers else ()


def _planes(weights: PackedWeights, groups: int, width: int) -> tuple[tuple[Plane, ...], Tensor]:
    planes, count, depth, all_bits = [], 0, padded(weights.depth), weights.encoding.bits
    for bits in (8, 4, 2, 1):
        if all_bits & bits:
            planes.append(Plane(count, bits, all_bits & -2 * bits, 32 * VECTOR // bits))
            count += -(-depth // planes[-1].reach)
    words = weights.words.unflatten(0, (groups, width))
    vectors = words.new_empty((groups, count, width, VECTOR))
    step = max(_UNPACKED_AT_ONCE // (groups * depth), 1)
    for first in range(0, width, step):
        rows = slice(first, first + step)
        codes = unpack_codes(words[:, rows].flatten(0, 1).contiguous(), all_bits)
        for plane in planes:
            own = _vectors(pad(codes, (0, padded(depth, plane.reach) - codes.shape[1])), plane)
            own = own.unflatten(0, (groups, -1)).transpose(1, 2)
            vectors[:, plane.first : plane.first + own.shape[1], rows] = own
    return tuple(planes), vectors


def _vectors(codes: Tensor, plane: Plane) -> Tensor:
    """uint8 [rows, columns] -> int32 [rows, vectors, VECTOR]"""
    lane = torch.uint8 if plane.bits == 1 else torch.int16
    shifts = torch.arange(0, 8 * lane.itemsize, plane.bits, dtype=lane, device=codes.device)
    bits = (codes >> plane.lowest).bitwise_and_((1 << plane.bits) - 1).to(lane)
    levels = bits.unflatten(1, (-1, len(shifts), _LANES)).bitwise_left_shift_(shifts[:, None])
    lanes: Tensor = levels.sum(2, dtype=lane)
    return lanes.view(torch.int32).view(len(codes), -1, VECTOR)


def _fields(factors: tuple[Factor, ...], depth: int) -> tuple[tuple[Field, ...], Tensor]:
    """With their words [rows, words], which cover the padded depth."""
    fields, words, count = [], [], 0
    for factor in factors:
        size, kind = factor.values.element_size(), str(factor.values.dtype).removeprefix("torch.")
        reach = min(4 // size * factor.span, WHOLE_ROW)
        fields.append(Field(count, 8 * size, kind, factor.span, reach))
        values = factor.values.new_zeros(len(factor.values), -(-padded(depth) // reach) * 4 // size)
        values[:, : factor.values.shape[1]] = factor.values
        words.append(values.view(torch.int32))
        count += words[-1].shape[1]
    return tuple(fields), torch.cat(words, dim=1)
