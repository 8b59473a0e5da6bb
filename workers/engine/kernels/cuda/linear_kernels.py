"""Triton kernels for products of rows in float16 pieces, and weights in pieces or in codes.

An output has one order of summation, whatever its tile: a tensor core sums a block of the depth,
blocks are added in order into parts, and the parts are added in order. The weights are the left
operand, so that few rows and many use the same instructions.
"""

import triton
import triton.language as tl

from logprobe_workers.engine.kernels.cuda.code_kernels import (
    SPANS,
    VECTOR,
    add_coded_block,
    add_offsets,
)

CHUNK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["row_count", "groups"])
def sort_rows(
    choices,  # float32 [tokens, token_rows]: each row's group
    order,  # [row_count]: the rows, group after group
    counts,  # [groups + 1]; the last group has the rows that chose none
    token_stride,
    token_rows,
    row_count,
    groups,
):
    """The grid is [groups + 1]."""
    group, earlier, count = tl.program_id(0), 0, 0
    for is_writing in tl.static_range(2):
        for first in range(0, row_count, CHUNK):
            rows = first + tl.arange(0, CHUNK)
            places = (rows // token_rows).to(tl.int64) * token_stride + rows % token_rows
            chosen = tl.load(choices + places, rows < row_count, -1.0)
            chosen = tl.where((chosen >= 0) & (chosen < groups), chosen, groups).to(tl.int32)
            if is_writing:
                is_own = (chosen == group) & (rows < row_count)
                ranks = earlier + count + tl.cumsum(is_own.to(tl.int32), 0) - 1
                tl.store(order + ranks, rows, is_own)
                count += tl.sum(is_own.to(tl.int32))
            else:
                earlier += tl.sum((chosen < group).to(tl.int32))
    tl.store(counts + group, count)


@triton.jit
def _find_group(counts, groups, tile, TILE_ROWS: tl.constexpr, PADDED_GROUPS: tl.constexpr):
    """A tile's group, its first place in the order, and where the group's places end."""
    numbers = tl.arange(0, PADDED_GROUPS)
    sizes = tl.load(counts + numbers, numbers <= groups, 0)
    tiles = tl.cdiv(sizes, TILE_ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(is_earlier.to(tl.int32))
    first = tl.sum(tl.where(is_earlier, sizes - tiles * TILE_ROWS, 0)) + tile * TILE_ROWS
    return group, first, tl.sum(tl.where(numbers <= group, sizes, 0))


@triton.jit
def add_block(
    part, weights, pieces, depth, row_depth, WEIGHT_PIECES: tl.constexpr, PIECES: tl.constexpr
):
    """A tensor core truncates its running sum. So an exact product gives it one block, the small
    terms first, and adds the result outside."""
    weight, piece = tl.load(weights), tl.load(pieces).T
    if PIECES == 2:
        small = tl.dot(weight, tl.load(pieces + row_depth).T)
        if WEIGHT_PIECES == 2:
            small = tl.dot(tl.load(weights + depth), piece, small)
        part += tl.dot(weight, piece, small)
    else:
        if WEIGHT_PIECES == 2:
            part = tl.dot(tl.load(weights + depth), piece, part)
        part = tl.dot(weight, piece, part)
    return part


@triton.jit
def _finish(total, columns, inside, weight_scales, row_scales, bias):
    if weight_scales is not None:
        total *= tl.load(weight_scales + columns, inside, 0.0)
    total *= row_scales
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0)
    return total


@triton.jit(do_not_specialize=["row_count", "groups"])
def multiply(
    pieces,  # [row_count / repeats, 2, row_depth]
    row_scales,  # [row_count / repeats]
    weights,  # [groups, width, WEIGHT_PIECES, depth], or the vectors of `Codes`
    weight_scales,  # [groups, width], or None for `Codes`
    factors,  # of `Codes`, or None
    sums,  # from `sum_spans` if the codes have offsets, or None
    bias,  # [groups, width], or None
    outputs,  # [row_count, width]; in a split, [parts, row_count, width] for `add_parts`
    order,  # from `sort_rows`, or None with one group
    counts,
    row_count,
    repeats,  # rows in a row that have the same pieces
    groups,
    width,
    row_depth,
    part_depth,
    PIECES: tl.constexpr,
    WEIGHT_PIECES: tl.constexpr,
    HELD: tl.constexpr,  # the arrangement of `Codes`, or None
    STAGES: tl.constexpr,  # with a number here, loads that feed no tensor core are prefetched too
    PADDED_GROUPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_PARTS: tl.constexpr,
    SPLIT: tl.constexpr,  # whether each part has its own programs
):
    """The grid is [row tiles of a band, width tiles, bands or else parts]. A band's rows stay in
    the cache while the weights pass."""
    tile, group, depth, own_width = tl.program_id(0), 0, row_depth, width
    if not SPLIT:
        tile += tl.program_id(2) * tl.num_programs(0)
    first, end = tile * TILE_ROWS, row_count
    if order is not None:
        group, first, end = _find_group(counts, groups, tile, TILE_ROWS, PADDED_GROUPS)
    if first >= end:
        return
    places = first + tl.arange(0, TILE_ROWS)
    rows = tl.minimum(places, end - 1)  # padding repeats the last row
    if order is not None:
        rows, exists = tl.load(order + rows), group < groups
        before = tl.cast(group, tl.int64) * width
        if HELD is None:
            weights += before * WEIGHT_PIECES * depth
            weight_scales += before
        else:
            weights += before * HELD.vectors * VECTOR
            factors += before * HELD.words
        if bias is not None:
            bias += before
        own_width, depth = tl.where(exists, width, 0), tl.where(exists, depth, 0)
    columns, block = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH), tl.arange(0, BLOCK)
    weight_rows = tl.minimum(columns, own_width - 1)
    pieces += (rows // repeats).to(tl.int64) * 2 * row_depth
    if HELD is None:
        weights += (weight_rows.to(tl.int64) * WEIGHT_PIECES * depth)[:, None] + block[None, :]
        pieces = pieces[:, None] + block[None, :]
    else:
        weights, factors = weights + weight_rows * VECTOR, factors + weight_rows

    begin, stop, offsets_depth = 0, depth, depth
    if SPLIT:
        begin = tl.program_id(2) * part_depth
        if sums is not None:  # the offsets are a part of their own, before the others
            offsets_depth = tl.where(begin == 0, depth, 0)
            begin = tl.where(begin == 0, depth, begin - part_depth)
        stop = tl.minimum(begin + part_depth, depth)
    part = tl.zeros([TILE_WIDTH, TILE_ROWS], tl.float32)
    total = tl.zeros([TILE_WIDTH, TILE_ROWS], tl.float32)
    if sums is not None:
        sums += (rows // repeats).to(tl.int64) * tl.cdiv(row_depth, HELD.span * SPANS) * SPANS
        if HAS_PARTS and not SPLIT:
            total = add_offsets(total, factors, sums, width, offsets_depth, HELD)
        else:
            part = add_offsets(part, factors, sums, width, offsets_depth, HELD)
    part_end = part_depth
    for at in tl.range(begin, stop, BLOCK, num_stages=STAGES):
        if HELD is None:
            part = add_block(
                part, weights + at, pieces + at, depth, row_depth, WEIGHT_PIECES, PIECES
            )
        else:
            part = add_coded_block(
                part, weights, factors, pieces, places < end, at, width, row_depth, PIECES, HELD
            )
        if HAS_PARTS and not SPLIT:  # noqa: SIM102  # Triton decides this one as it compiles
            if at + BLOCK == part_end:
                total, part, part_end = total + part, tl.zeros_like(part), part_end + part_depth

    columns = columns[:, None]
    inside = (columns < width) & (places < end)[None, :]
    if SPLIT:
        saved = tl.program_id(2) * row_count + rows
        tl.store(outputs + saved[None, :] * width + columns, part, inside)
    else:
        scales = tl.load(row_scales + rows // repeats)[None, :]
        total = total + part if HAS_PARTS else part
        total = _finish(total, columns, columns < own_width, weight_scales, scales, bias)
        if order is not None:
            total = tl.where(columns < own_width, total, 0.0)
        outputs += rows.to(tl.int64)[None, :] * width + columns
        tl.store(outputs, total, inside)


@triton.jit
def add_parts(parts, row_scales, weight_scales, bias, outputs, repeats, width, PARTS: tl.constexpr):
    """Ends a split as `multiply` ends without one. The grid is [rows, chunks of the width]."""
    row, columns = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    total, inside = tl.zeros([CHUNK], tl.float32), columns < width
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (part * tl.num_programs(0) + row) * width + columns, inside, 0.0)
    scale = tl.load(row_scales + row // repeats)
    total = _finish(total, columns, inside, weight_scales, scale, bias)
    tl.store(outputs + row * width + columns, total, inside)


@triton.jit(do_not_specialize=["groups"])
def reorder_rows(
    pieces,  # [rows / repeats, 2, padded_depth]
    scales,
    new_pieces,  # [rows, 2, padded_depth]
    new_scales,
    columns,  # [groups, depth]: the column that each place gets
    order,  # from `sort_rows`, or None with one group
    counts,
    repeats,
    groups,
    depth,
    padded_depth,
    PIECES: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
):
    """Gives each row the order of its group's codes. The grid is [rows, chunks of the depth]."""
    row, places = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    if order is not None:
        group, _, _ = _find_group(counts, groups, row, 1, PADDED_GROUPS)
        columns += tl.minimum(group, groups - 1) * depth
        row = tl.load(order + row)
    tl.store(new_scales + row, tl.load(scales + row // repeats), tl.program_id(1) == 0)
    pieces += (row // repeats).to(tl.int64) * 2 * padded_depth
    pieces += tl.load(columns + places, places < depth, 0)
    new_pieces += row.to(tl.int64) * 2 * padded_depth + places
    for piece in tl.static_range(PIECES):
        numbers = tl.load(pieces + piece * padded_depth, places < depth, 0.0)
        tl.store(new_pieces + piece * padded_depth, numbers, places < padded_depth)


@triton.jit
def look_up(
    indices,  # float32 [tokens], with the stride below
    weights,  # [width, WEIGHT_PIECES, padded_depth]
    weight_scales,
    outputs,  # [tokens, depth]
    token_stride,
    width,
    depth,
    padded_depth,
    WEIGHT_PIECES: tl.constexpr,
):
    """The grid is [tokens, chunks of the depth]."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    index = tl.load(indices + token * token_stride)
    row = tl.where(index > 0, tl.minimum(index, width - 1), 0).to(tl.int64)  # NaN is 0
    weights += row * WEIGHT_PIECES * padded_depth + columns
    numbers = tl.load(weights, columns < depth, 0.0).to(tl.float32)
    if WEIGHT_PIECES == 2:
        numbers += tl.load(weights + padded_depth, columns < depth, 0.0).to(tl.float32)
    numbers *= tl.load(weight_scales + row)
    tl.store(outputs + token * depth + columns, numbers, columns < depth)
