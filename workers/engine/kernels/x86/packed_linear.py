"""Linear layers and embeddings whose weights are packed.

The weights are unpacked to float32, a partial sum of a panel at a time, and go through the tiles of
`panels`. A single row meets them in registers. Either way an output has the bits that float32
weights of those values would give it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.checkpoints.packing.codes import BLOCK
from logprobe_workers.engine.kernels.program import Matrix, packed_rows
from logprobe_workers.engine.kernels.x86.compiling import call_address, inlined, serial, thread_rows
from logprobe_workers.engine.kernels.x86.functions import load_some, store_some
from logprobe_workers.engine.kernels.x86.linear import (
    LinearRecord,
    LookupRecord,
    multiply_rows,
    named_row,
)
from logprobe_workers.engine.kernels.x86.panels import (
    BLOCK_ROWS,
    PARTIAL_SUM,
    add_tile,
    gather_block,
    padded_depth,
    tile_rows,
)
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    TILE_ROWS,
    load,
    offset,
    pointer_like,
    splat,
    store,
)
from logprobe_workers.engine.kernels.x86.stages import (
    floats,
    locate,
    own_scratch,
    read_frame,
    reader,
    stage_kernel,
)
from logprobe_workers.engine.kernels.x86.unpacking import (
    LINE,
    PREFETCH_COLUMNS,
    Functions,
    functions_for,
)

UNPACKED_BYTES = 4 * PARTIAL_SUM * LANES
_INPUTS_AT = TILE_ROWS * LANES  # in a block, as `gather_block` writes it


class Packing(NamedTuple):
    functions: Functions
    panel_bytes: int
    factor_bytes: int  # of a panel
    first_group: int  # its address
    order: int  # `Matrix.order`, or 0

    @classmethod
    def of(cls, matrix: Matrix, panels: Tensor) -> "Packing":
        assert matrix.layout is not None
        word_bytes = -(-matrix.shape[2] // BLOCK) * matrix.layout.encoding.bits * 4 * LANES
        order, size = 0 if matrix.order is None else matrix.order.data_ptr(), panels.shape[2]
        return cls(functions_for(matrix.layout), size, size - word_bytes, panels.data_ptr(), order)


class _PackedLinear(NamedTuple):
    linear: LinearRecord
    packing: Packing


class _PackedLookup(NamedTuple):
    lookup: LookupRecord
    packing: Packing


_read_linear, _read_lookup = reader(_PackedLinear), reader(_PackedLookup)


def pack_panels(weights: Tensor) -> Tensor:
    """Packed [groups, width, depth] -> bytes [groups, panels, size], as `unpacking` reads them."""
    (groups, width, depth), rows = weights.shape, packed_rows(weights)
    depth += -depth % BLOCK
    parts, end = [], 0  # each with where it begins in a panel
    for factor in rows.factors:
        parts.append((end, factor.values))
        end += -(-depth // factor.span) * LANES * factor.values.itemsize
    parts.append((end := end + -end % LINE, rows.words))
    size = end + LANES * rows.words[0].nbytes
    panels = torch.zeros((groups, -(-width // LANES), size), dtype=torch.uint8)
    whole, rest = divmod(width, LANES)
    for start, values in parts:
        source = values.unflatten(0, (groups, width))
        target = panels[..., start : start + LANES * values[0].nbytes].view(values.dtype)
        target = target.unflatten(2, (-1, LANES)).mT  # [groups, panels, LANES, columns]
        target[:, :whole] = source[:, : whole * LANES].unflatten(1, (whole, LANES))
        target[:, -1, :rest] = source[:, whole * LANES :]
    return panels


def block_bytes(depth: int) -> int:
    """The scratch memory for a block of rows, unpacked weights, and the block's totals."""
    inputs = _INPUTS_AT + BLOCK_ROWS * -(-depth // PARTIAL_SUM) * PARTIAL_SUM
    return 4 * (inputs + BLOCK_ROWS * LANES) + UNPACKED_BYTES


@stage_kernel
def linear(record: int, frame: int, counter: Any, _like: Any) -> None:
    multiply_rows(record, frame, counter, _read_linear(record, 0), _gather, _multiply_block)


@serial
def _gather(sources: Any, count: int, matrix: Any, stage: Any, block: int) -> None:
    if not stage.packing.order:
        gather_block(sources, count, matrix.depth, floats(0), block)
        return
    group = (matrix.weights - stage.packing.first_group) // stage.linear.group_bytes
    order = offset(pointer_like(np.int32(0), stage.packing.order), group * matrix.depth)
    for row in range(count):
        for begin in range(0, matrix.depth, PARTIAL_SUM):
            target = offset(floats(block), _INPUTS_AT + begin * BLOCK_ROWS + row * PARTIAL_SUM)
            size = min(PARTIAL_SUM, matrix.depth - begin)
            for place in range(size):
                target[place] = floats(sources[row])[order[begin + place]]
            for place in range(size, padded_depth(size)):
                target[place] = 0


@serial
def _multiply_block(
    block: int, count: int, matrix: Any, stage: Any, panels: Any, targets: Any, _adds: bool
) -> None:
    packing, depth = stage.packing, padded_depth(matrix.depth)
    unpacked = block + stage.linear.block_bytes - UNPACKED_BYTES
    totals, inputs = unpacked - 4 * BLOCK_ROWS * LANES, block + 4 * _INPUTS_AT
    for panel in range(panels[0], panels[1]):
        weights, first = matrix.weights + panel * packing.panel_bytes, panel * LANES
        columns = matrix.width - first
        bias = load_some(offset(floats(matrix.bias), first), columns) if matrix.bias else splat(0)
        for row in range(count):
            store(offset(floats(totals), row * LANES), bias)
        if count == 1:
            call_address(packing.functions.multiply_row, (weights, depth, inputs, totals))
        else:
            _add_tiles(packing, weights, depth, (inputs, count), unpacked, totals)
        for row in range(count):
            total = load(offset(floats(totals), row * LANES))
            store_some(offset(floats(targets[row]), first), total, columns)


@inlined
def _add_tiles(
    packing: Any, weights: int, depth: int, rows: Any, unpacked: int, totals: int
) -> None:
    """The tiles share the prefetching of the packed bytes that follow."""
    inputs, count = rows
    prefetch_step = -(-packing.panel_bytes // (4 * depth * -(-count // TILE_ROWS)))
    for begin in range(0, depth, PARTIAL_SUM):
        columns, row = min(PARTIAL_SUM, depth - begin), 0
        ahead = (begin + PREFETCH_COLUMNS) * packing.panel_bytes // depth
        upcoming = floats(weights + packing.factor_bytes + ahead)
        call_address(packing.functions.unpack, (weights, depth, begin, columns, unpacked))
        while row < count:
            size = tile_rows(count - row)
            source = offset(floats(inputs), begin * BLOCK_ROWS + row * PARTIAL_SUM)
            own = offset(floats(totals), row * LANES)
            add_tile(size, (source, columns, floats(unpacked), own, upcoming, prefetch_step))
            row, upcoming = row + size, offset(upcoming, columns * prefetch_step)


@stage_kernel
def lookup(record: int, frame_at: int, _counter: Any, _like: Any) -> None:
    (stage, packing), frame = _read_lookup(record, 0), read_frame(frame_at, 0)
    unpacked, depth = own_scratch(frame), padded_depth(stage.matrix.depth)
    order = pointer_like(np.int32(0), packing.order)
    for token in thread_rows(frame.tokens):
        panel, column = divmod(named_row(stage, frame, token), LANES)
        weights = stage.matrix.weights + panel * packing.panel_bytes
        output = floats(locate(frame, 0, stage.output, token))
        for begin in range(0, depth, PARTIAL_SUM):
            columns = min(PARTIAL_SUM, depth - begin)
            call_address(packing.functions.unpack, (weights, depth, begin, columns, unpacked))
            for k in range(begin, min(begin + PARTIAL_SUM, stage.matrix.depth)):
                value = floats(unpacked)[(k - begin) * LANES + column]
                output[order[k] if packing.order else k] = value
