"""Launches the linear kernels. A step's size chooses the tile, but never the order of summation."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from logprobe_workers.engine.kernels.cuda import code_kernels
from logprobe_workers.engine.kernels.cuda import linear_kernels as kernels
from logprobe_workers.engine.kernels.cuda.codes import Codes
from logprobe_workers.engine.kernels.cuda.pieces import BLOCK, Pieces, padded

_CHUNK = kernels.CHUNK.value
_BAND = 8  # row tiles
_FULL = 96  # programs that keep most of a GPU busy; with fewer, a product is split
_SPLIT_PROGRAMS = 256  # that a product of one row should have, to draw all the memory's bandwidth
_MOST_PARTS = 8
_LEAST_PART = 512  # columns
_LEAST_GROUPS = 64  # that a kernel is compiled for, so that most counts of groups share one


class Tile(NamedTuple):
    rows: int
    width: int
    warps: int
    stages: int


_TILES = [Tile(16, 64, 4, 5), Tile(64, 64, 4, 4), Tile(128, 128, 8, 3)]
# A block of codes has few bytes, so more blocks are on their way, and more weights share a row.
_CODE_TILES = [Tile(16, 128, 4, 6), Tile(64, 128, 8, 4), Tile(128, 128, 8, 3)]


class _Plan(NamedTuple):
    tile: Tile
    grid: tuple[int, int, int]
    part_depth: int
    is_split: bool


class Grouping(NamedTuple):
    order: Tensor  # the rows, group after group
    counts: Tensor  # [groups + 1]; the last group has the rows that chose none


def pieces_for(precision: torch.dtype) -> int:
    """How many pieces of a row are multiplied."""
    return 2 if precision == torch.float32 else 1


def group_rows(choices: Tensor, groups: int) -> Grouping:
    """float32 [tokens, rows of a token], whose last axis is contiguous."""
    order, counts = (choices.new_empty(n, dtype=torch.int32) for n in (choices.numel(), groups + 1))
    sizes = choices.stride(0), choices.shape[1], len(order), groups
    kernels.sort_rows[(groups + 1,)](choices, order, counts, *sizes)
    return Grouping(order, counts)


def multiply(
    rows: Pieces,
    weights: Pieces | Codes,
    precision: torch.dtype,
    bias: Tensor | None = None,
    grouping: Grouping | None = None,
    repeats: int = 1,
) -> Tensor:
    """Returns float32 [rows * repeats, width]."""
    count, depth = len(rows.scales) * repeats, rows.numbers.shape[2]
    _, width, weight_pieces, _ = _shape(weights)
    operands: tuple[Tensor | None, ...] = (*weights[:2], None, None)
    if held := weights.arrangement if isinstance(weights, Codes) else None:
        assert isinstance(weights, Codes)
        if weights.order is not None:
            rows, repeats = _reordered(rows, weights.order, precision, grouping, repeats), 1
        sums = _span_sums(rows, held.span, precision) if held.has_offsets else None
        operands = weights.vectors, None, weights.factors, sums
    groups = 1 if grouping is None else len(grouping.counts) - 1
    plan = _plan(count, None if grouping is None else groups, width, depth, weight_pieces)
    tile, grid, part_depth, is_split = plan
    parts = cdiv(depth, part_depth)
    if is_split and operands[3] is not None:  # the offsets get programs of their own
        grid = *grid[:2], (parts := parts + 1)
    outputs = rows.scales.new_empty((count, width))
    target = outputs.new_empty((parts, count, width)) if is_split else outputs
    kernels.multiply[grid](
        *(*rows, *operands, bias, target, *(grouping or (None, None))),
        *(count, repeats, groups, width, depth, part_depth),
        PIECES=pieces_for(precision),
        WEIGHT_PIECES=weight_pieces,
        HELD=held,
        STAGES=tile.stages if held else None,
        PADDED_GROUPS=_padded_groups(groups),
        TILE_ROWS=tile.rows,
        TILE_WIDTH=tile.width,
        BLOCK=BLOCK,
        HAS_PARTS=parts > 1,
        SPLIT=is_split,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,  # or each variant would fuse other operations
    )
    if is_split:
        kernels.add_parts[count, cdiv(width, _CHUNK)](
            *(target, rows.scales, operands[1], bias, outputs, repeats, width, parts),
            enable_fp_fusion=False,
        )
    return outputs


def look_up(indices: Tensor, table: Pieces | Codes, depth: int) -> Tensor:
    """float32 [tokens, 1] -> [tokens, depth]"""
    (_, width, count, padded_depth), tokens = _shape(table), len(indices)
    outputs = indices.new_empty((tokens, depth))
    sizes = indices.stride(0), width, depth
    if isinstance(table, Codes):
        code_kernels.look_up[tokens, padded_depth // BLOCK](
            *(indices, table.vectors, table.factors, table.order, outputs, *sizes),
            HELD=table.arrangement,
            num_warps=1,
        )
    else:
        kernels.look_up[tokens, cdiv(depth, _CHUNK)](
            indices, *table, outputs, *sizes, padded_depth, count
        )
    return outputs


def variant_sizes(rows: int, weights: Pieces | Codes, is_grouped: bool) -> list[int]:
    """Rising numbers of tokens, of so many `rows` each, that reach every variant of the kernel."""
    groups, width, weight_pieces, depth = _shape(weights)
    sizes: dict[tuple[Tile, bool], int] = {}
    # A variant begins where the rows outgrow some number of tiles.
    edges = {0} | {tile.rows * count for tile in _TILES for count in range(1, _BAND + 1)}
    for tokens in sorted(edge * groups // rows + 1 for edge in edges):
        plan = _plan(tokens * rows, groups if is_grouped else None, width, depth, weight_pieces)
        sizes.setdefault((plan.tile, plan.is_split), tokens)
    return list(sizes.values())


def _shape(weights: Pieces | Codes) -> tuple[int, ...]:
    """The groups, the width, the pieces and the padded depth. Codes have no pieces."""
    if isinstance(weights, Pieces):
        return weights.numbers.shape
    return len(weights.vectors), weights.vectors.shape[2], 0, padded(weights.depth)


def _reordered(
    rows: Pieces, columns: Tensor, precision: torch.dtype, grouping: Grouping | None, repeats: int
) -> Pieces:
    """Each of the repeated rows, with its columns in the order of the codes that it meets."""
    count, depth = len(rows.scales) * repeats, rows.numbers.shape[2]
    new = Pieces(rows.numbers.new_empty((count, 2, depth)), rows.scales.new_empty(count))
    kernels.reorder_rows[count, cdiv(depth, _CHUNK)](
        *(*rows, *new, columns, *(grouping or (None, None)), repeats, *columns.shape, depth),
        PIECES=pieces_for(precision),
        PADDED_GROUPS=_padded_groups(len(columns)),
    )
    return new


def _span_sums(rows: Pieces, span: int, precision: torch.dtype) -> Tensor:
    count, _, depth = rows.numbers.shape
    runs = cdiv(depth, span * code_kernels.SPANS.value)
    sums = rows.scales.new_empty((count, runs, code_kernels.SPANS.value))
    code_kernels.sum_spans[count, runs](
        rows.numbers, sums, depth, pieces_for(precision), span, num_warps=1
    )
    return sums


def _padded_groups(groups: int) -> int:
    return max(int(next_power_of_2(groups + 1)), _LEAST_GROUPS)


def _plan(rows: int, groups: int | None, width: int, depth: int, weight_pieces: int) -> _Plan:
    tile = _tile_for(cdiv(rows, groups or 1), weight_pieces)
    tiles = min(cdiv(rows, tile.rows) + (groups or 0), rows)  # each group may leave one part empty
    part_depth = _part_depth(width, depth, weight_pieces) if groups is None else depth
    parts, width_tiles = cdiv(depth, part_depth), cdiv(width, tile.width)
    full = _FULL * (2 if tile is _CODE_TILES[0] else 1)  # its few warps also have to unpack
    is_split = parts > 1 and tiles <= _BAND and tiles * width_tiles < full
    grid = min(tiles, _BAND), width_tiles, parts if is_split else cdiv(tiles, _BAND)
    return _Plan(tile, grid, part_depth, is_split)


def _tile_for(rows: int, weight_pieces: int) -> Tile:
    if weight_pieces < 2:
        tiles = _TILES if weight_pieces else _CODE_TILES[: 3 if _is_hopper() else 2]
        return next((tile for tile in tiles if rows <= tile.rows), tiles[-1])
    # A second piece of the weights leaves less shared memory.
    return _TILES[rows > _TILES[0].rows]._replace(stages=3)


@cache
def _is_hopper() -> bool:
    """Other GPUs hold both operands in registers, and would spill them with 128 rows of codes."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9


def _part_depth(width: int, depth: int, weight_pieces: int) -> int:
    """It follows the layer's shape alone."""
    columns = _SPLIT_PROGRAMS * _tile_for(1, weight_pieces).width
    wanted = cdiv(columns, width) if weight_pieces else round(columns / width)
    parts = min(wanted, _MOST_PARTS, depth // _LEAST_PART)
    return padded(cdiv(depth, max(parts, 1)))
