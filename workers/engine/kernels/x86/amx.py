"""Linear layers with bfloat16 weights on AMX's tiles.

A float32 row is written as a sum of bfloat16 pieces, each the rounded rest of those before, and
each piece is multiplied by the same weights. A tile's rows do not affect each other, so a row's
bits do not depend on its company. The weights are the panels that AVX-512 reads.
"""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from logprobe_workers.engine.kernels.x86 import tile_unit
from logprobe_workers.engine.kernels.x86.compiling import inlined, serial
from logprobe_workers.engine.kernels.x86.executor import Kernel, NativeExecutor
from logprobe_workers.engine.kernels.x86.functions import load_some, store_some
from logprobe_workers.engine.kernels.x86.linear import multiply_rows
from logprobe_workers.engine.kernels.x86.panels import HEADER_BYTES, padded_depth
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    load,
    offset,
    pointer_like,
    prefetch,
    splat,
    store,
)
from logprobe_workers.engine.kernels.x86.stages import (
    floats,
    own_scratch,
    read_frame,
    stage_kernel,
)
from logprobe_workers.engine.kernels.x86.tile_unit import ROW_BYTES, ROWS, TILE_BYTES

_EXACT_PIECES = 3  # with two, a logprob of SmolLM2 is now and then more than 2e-4 off
_STEP = ROW_BYTES // 2  # the depth of one product
_PANEL_STRIDE = 2 * ROW_BYTES  # a pair of depths, for a panel's 32 outputs
_STEP_BYTES = ROWS * _PANEL_STRIDE
_TOTALS_BYTES = 4 * TILE_BYTES


class AmxExecutor(NativeExecutor):
    def __init__(self, is_emulated: bool = False) -> None:
        super().__init__()
        if not is_emulated:
            tile_unit.request_tiles()
        self._kernel = _emulated if is_emulated else _on_tiles

    def linear_kernel(self, dtype: torch.dtype) -> Kernel:
        return self._kernel if dtype == torch.bfloat16 else super().linear_kernel(dtype)


@stage_kernel
def _on_tiles(record: int, frame: int, counter: Any, like: Any) -> None:
    """`like` has the type of the precision, not of the weights."""
    tile_unit.configure()
    multiply_rows(record, frame, counter, (None, _pieces(like)), _split_block, _multiply_block)
    tile_unit.release()


@stage_kernel
def _emulated(record: int, frame: int, counter: Any, like: Any) -> None:
    registers = own_scratch(read_frame(frame, 0)) + _TOTALS_BYTES
    multiply_rows(record, frame, counter, (registers, _pieces(like)), _split_block, _multiply_block)


@intrinsic
def _pieces(_: Any, like: Any) -> Any:
    """Float16 has three bits more than bfloat16, so it takes a second piece."""
    count = {types.float32: _EXACT_PIECES, types.int16: 2, types.uint16: 1}[like.dtype]
    return types.int64(like), lambda context, *_: context.get_constant(types.int64, count)


@serial
def _split_block(sources: Any, count: int, matrix: Any, unit: Any, block: int) -> None:
    """Writes the rows' pieces as tiles: [tiles of rows, steps, pieces, ROWS, _STEP]."""
    pieces, depth, steps = unit[1], matrix.depth, padded_depth(matrix.depth) // _STEP
    for row in range(count):
        first = (
            block
            + HEADER_BYTES
            + row // ROWS * steps * pieces * TILE_BYTES
            + row % ROWS * ROW_BYTES
        )
        for step in range(steps):
            rest = load_some(offset(floats(sources[row]), step * _STEP), depth - step * _STEP)
            for piece in range(pieces):
                target = pointer_like(np.uint16(0), first + (step * pieces + piece) * TILE_BYTES)
                store(target, rest)
                rest = rest - load(target)


@serial
def _multiply_block(
    block: int, count: int, matrix: Any, unit: Any, panels: Any, targets: Any, _adds: bool
) -> None:
    """Two tiles of rows at a time meet the two tiles of a panel's step."""
    registers, pieces = unit
    steps, passes = padded_depth(matrix.depth) // _STEP, -(-count // (2 * ROWS))
    tile_stride = steps * pieces * TILE_BYTES
    # Each pass prefetches its part of the next panel. A single one looks two steps ahead.
    share = -(-_STEP_BYTES // ROW_BYTES // passes) * ROW_BYTES
    distance = steps * _STEP_BYTES if passes > 1 else 2 * _STEP_BYTES
    for panel in range(panels[0], panels[1]):
        weights, first = matrix.weights + panel * steps * _STEP_BYTES, panel * LANES
        columns, upcoming = matrix.width - first, weights + distance
        bias = load_some(offset(floats(matrix.bias), first), columns) if matrix.bias else splat(0)
        for row in range(0, count, 2 * ROWS):
            rows, has_two = block + HEADER_BYTES + row // ROWS * tile_stride, count - row > ROWS
            tile_unit.zero(registers, 0)
            tile_unit.zero(registers, 1)
            tile_unit.zero(registers, 2)
            tile_unit.zero(registers, 3)
            for step in range(steps):
                for line in range(upcoming, upcoming + share, ROW_BYTES):
                    prefetch(floats(line))
                upcoming += share
                tile_unit.load(registers, 4, weights + step * _STEP_BYTES, _PANEL_STRIDE)
                tile_unit.load(
                    registers, 5, weights + step * _STEP_BYTES + ROW_BYTES, _PANEL_STRIDE
                )
                for piece in range(step * pieces, (step + 1) * pieces):
                    _add_products(registers, rows + piece * TILE_BYTES, tile_stride, has_two)
            tile_unit.store(registers, 0, block, _PANEL_STRIDE)
            tile_unit.store(registers, 1, block + ROW_BYTES, _PANEL_STRIDE)
            if has_two:
                tile_unit.store(registers, 2, block + _STEP_BYTES, _PANEL_STRIDE)
                tile_unit.store(registers, 3, block + _STEP_BYTES + ROW_BYTES, _PANEL_STRIDE)
            for place in range(min(2 * ROWS, count - row)):
                total = load(offset(floats(block), place * LANES)) + bias
                store_some(offset(floats(targets[row + place]), first), total, columns)


@inlined
def _add_products(registers: Any, rows: int, tile_stride: int, has_two: bool) -> None:
    tile_unit.load(registers, 6, rows, ROW_BYTES)
    tile_unit.add_product(registers, 0, 6, 4)
    tile_unit.add_product(registers, 1, 6, 5)
    if has_two:
        tile_unit.load(registers, 7, rows + tile_stride, ROW_BYTES)
        tile_unit.add_product(registers, 2, 7, 4)
        tile_unit.add_product(registers, 3, 7, 5)
