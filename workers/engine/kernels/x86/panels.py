"""The layout of weights, and their product with a block of rows in float32 arithmetic.

A panel holds LANES outputs' weights as [depth, LANES]. Decoding is bound by reading them, so 16-bit
weights stay so, and are widened in registers. An output is its bias plus partial sums of a fixed
length, in order, whatever tile its row falls in.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.x86.compiling import inlined, serial
from logprobe_workers.engine.kernels.x86.functions import copy_padded, load_some, store_some
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    TILE_ROWS,
    add_outer,
    add_to_rows,
    load,
    load_pair,
    offset,
    pointer_like,
    prefetch,
    splat,
    store,
    zero_tile,
)
from logprobe_workers.engine.kernels.x86.stages import floats

BLOCK_ROWS = 96  # inputs that stay in the second-level cache while the weights pass
PARTIAL_SUM = 192  # terms summed by themselves: one long sum would gather more rounding error
DEPTH_MULTIPLE = 32  # AMX's
HEADER_BYTES = 16 << 10  # of a block, for sums on their way to the outputs
_SHORT_PREFETCH = 2048  # its distance, in weights


class Panels(NamedTuple):
    """One group's weights. Those of the next group, and its bias, follow them."""

    weights: int
    bias: int  # or 0
    width: int
    depth: int


def pack_panels(weights: Tensor) -> Tensor:
    """[groups, width, depth] -> [groups, panels, padded depth, LANES], padded with zeros."""
    groups, width, depth = weights.shape
    panels = weights.new_empty((groups, -(-width // LANES), depth + -depth % DEPTH_MULTIPLE, LANES))
    panels[:, -1] = 0
    write_panels(panels, 0, weights)
    return panels


def write_panels(panels: Tensor, first: int, weights: Tensor) -> None:
    """Lays out weights [groups, columns, depth] as the panels' columns from `first` on."""
    together = 2 if panels.dtype == torch.bfloat16 else 1  # see `simd.load_pair`
    end, padding = first + weights.shape[1], panels.shape[2] - weights.shape[2]
    # The whole panels, and before and after them a part of one.
    inner = min(first + -first % LANES, end)
    cuts = dict.fromkeys([first, inner, max(inner, end - end % LANES), end])
    for group, packed in zip(weights, panels, strict=True):
        padded = torch.nn.functional.pad(group, (0, padding)) if padding else group
        by_column = packed.view(len(packed), -1, LANES, together).transpose(1, 2)
        for start, stop in pairwise(cuts):
            lanes = slice(start % LANES, (stop - 1) % LANES + 1)
            target = by_column[start // LANES : -(-stop // LANES), lanes]
            target.copy_(padded[start - first : stop - first].view(target.shape))


def block_bytes(depth: int) -> int:
    """The scratch memory for a block of rows, with room for AMX's pieces and tiles."""
    return BLOCK_ROWS * 6 * -(-depth // PARTIAL_SUM) * PARTIAL_SUM + HEADER_BYTES


@inlined
def padded_depth(depth: int) -> int:
    return depth + -depth % DEPTH_MULTIPLE


@serial
def gather_block(sources: Any, count: int, depth: int, _like: Any, block: int) -> None:
    """Copies the rows at the `sources` addresses to [partial sums, BLOCK_ROWS, PARTIAL_SUM], after
    the room for a tile's totals. The tiles then read them at constant offsets."""
    for row in range(count):
        for begin in range(0, depth, PARTIAL_SUM):
            target = offset(
                floats(block), TILE_ROWS * LANES + begin * BLOCK_ROWS + row * PARTIAL_SUM
            )
            size = min(PARTIAL_SUM, depth - begin)
            store(offset(target, padded_depth(size) - LANES), splat(0))
            copy_padded(offset(floats(sources[row]), begin), target, size)


@serial
def multiply_block(
    block: int, count: int, matrix: Any, like: Any, panels: Any, targets: Any, adds: bool
) -> None:
    """Writes, or with `adds` adds, the product of a gathered block with the range of `panels` to
    the rows at the `targets` addresses."""
    depth, totals = padded_depth(matrix.depth), floats(block)
    # Each pass over a panel prefetches its part of the next one. A single pass looks less far
    # ahead, since at the end of a range the next panel is another thread's.
    prefetch_step = -(-LANES // -(-count // TILE_ROWS))
    distance = depth * LANES if count > TILE_ROWS else _SHORT_PREFETCH
    for panel in range(panels[0], panels[1]):
        weights = offset(pointer_like(like, matrix.weights), panel * depth * LANES)
        upcoming, first = offset(weights, distance), panel * LANES
        columns, row = matrix.width - first, 0
        bias = load_some(offset(floats(matrix.bias), first), columns) if matrix.bias else splat(0)
        while row < count:
            size = tile_rows(count - row)
            for place in range(size):
                target = offset(floats(targets[row + place]), first)
                store(offset(totals, place * LANES), load_some(target, columns) if adds else bias)
            source = offset(totals, TILE_ROWS * LANES + row * PARTIAL_SUM)
            add_tile(size, (source, depth, weights, totals, upcoming, prefetch_step))
            for place in range(size):
                target = offset(floats(targets[row + place]), first)
                store_some(target, load(offset(totals, place * LANES)), columns)
            row, upcoming = row + size, offset(upcoming, depth * prefetch_step)


@inlined
def tile_rows(left: int) -> int:
    """How many of the rows that are left make the next tile."""
    return TILE_ROWS if left >= TILE_ROWS else 4 if left >= 4 else 2 if left >= 2 else 1


@inlined
def add_tile(rows: int, operands: Any) -> None:
    """Adds the product of a tile's gathered rows and a panel to their totals."""
    if rows == TILE_ROWS:
        _tile(zero_tile(TILE_ROWS), operands)
    elif rows == 4:
        _tile(zero_tile(4), operands)
    elif rows == 2:
        _tile(zero_tile(2), operands)
    else:
        _tile(zero_tile(1), operands)


@inlined
def _tile(zeros: Any, operands: Any) -> None:
    source, depth, weights, totals, upcoming, prefetch_step = operands
    for begin in range(0, depth, PARTIAL_SUM):
        sums, inputs = zeros, offset(source, begin * (BLOCK_ROWS - 1))
        for k in range(begin, min(begin + PARTIAL_SUM, depth), 2):
            prefetch(offset(upcoming, k * prefetch_step))
            prefetch(offset(upcoming, (k + 1) * prefetch_step))
            even, odd = load_pair(offset(weights, k * LANES))
            sums = add_outer(sums, offset(inputs, k), PARTIAL_SUM, even)
            sums = add_outer(sums, offset(inputs, k + 1), PARTIAL_SUM, odd)
        add_to_rows(totals, LANES, sums)
