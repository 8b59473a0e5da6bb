"""Triton kernels for LoRA. `shrink` or `look_up` gives each token that has an adapter its low-rank
values, and `expand` adds their product to the layer's output.

They read all that differs between steps of one size from the device: the adapters' tables, the
tiles, and where the low-rank values lie. There is one tile and one order of summation.
"""

import triton
import triton.language as tl

from logprobe_workers.engine.kernels.cuda.linear_kernels import CHUNK, add_block

TILE_TOKENS = tl.constexpr(16)
TILE_RANK = tl.constexpr(16)  # a rank is padded to a multiple of it
TILE_WIDTH = tl.constexpr(128)
RANK_PROGRAMS = tl.constexpr(2)  # that take turns with the tiles of a rank

# The words of a layer's record, as in `adapters._Layer`.
_RANK, _DOWN, _DOWN_SCALES, _UP, _GAINS = map(tl.constexpr, range(5))
_ROWS, _ROW_SCALES, _ROW_PIECES = map(tl.constexpr, range(5, 8))


@triton.jit
def _read_step(step):
    """How many tiles there are; the low-rank values [parts, tokens, largest rank]; that rank."""
    return tl.load(step).to(tl.int32), _floats(step + 1), tl.load(step + 2)


@triton.jit
def _read_tile(tiles, order, tile, word):
    """A layer's record for the tile's adapter, its tokens, and which of those are no padding."""
    record = tl.load(tiles + 3 * tile).to(tiles.dtype) + word
    places = tl.load(tiles + 3 * tile + 1) + tl.arange(0, TILE_TOKENS)
    end = tl.load(tiles + 3 * tile + 2)
    return record, tl.load(order + tl.minimum(places, end - 1)), places < end


@triton.jit
def _floats(word):
    return tl.load(word).to(tl.pointer_type(tl.float32))


@triton.jit(do_not_specialize=["token_count", "parts"])
def shrink(
    step,  # [3], for `_read_step`
    tiles,  # [tiles, 3]: an adapter's table, and the first and the end of its places in `order`
    order,  # the tokens, adapter after adapter
    projections,  # [projections, 3]: a layer's word in a table, its first output, and its width
    pieces,  # [token_count, 2, depth]
    row_scales,  # [token_count]
    token_count,
    parts,  # of the depth; each projection's are parts of the low-rank values
    depth,
    part_depth,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The grid is [programs that take turns with the tiles, projections * parts, RANK_PROGRAMS]."""
    tile_count, low_rank, stride = _read_step(step)
    word = tl.load(projections + 3 * (tl.program_id(1) // parts))
    low_rank += tl.program_id(1) * stride * token_count
    begin, block = tl.program_id(1) % parts * part_depth, tl.arange(0, BLOCK)
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        record, tokens, is_token = _read_tile(tiles, order, tile, word)
        rank = tl.load(record + _RANK).to(tl.int32)
        down = tl.multiple_of(tl.load(record + _DOWN).to(pieces.dtype), 16)
        rows = pieces + (tokens * 2 * depth)[:, None] + block[None, :]
        for first in range(tl.program_id(2) * TILE_RANK, rank, RANK_PROGRAMS * TILE_RANK):
            ranks = first + tl.arange(0, TILE_RANK)
            weights = down + (ranks.to(tl.int64) * 2 * depth)[:, None] + block[None, :]
            total = tl.zeros([TILE_RANK, TILE_TOKENS], tl.float32)
            for at in range(begin, tl.minimum(begin + part_depth, depth), BLOCK):
                total = add_block(total, weights + at, rows + at, depth, depth, 2, PIECES)
            total *= tl.load(_floats(record + _DOWN_SCALES) + ranks)[:, None]
            total *= tl.load(row_scales + tokens)[None, :]
            tl.store(low_rank + tokens[None, :] * stride + ranks[:, None], total, is_token[None, :])


@triton.jit(do_not_specialize=["word"])
def look_up(
    step,
    tables,  # [tokens]: the address of each one's, or 0
    indices,  # float32 [tokens], with the stride below
    outputs,  # [tokens, depth]: the base's rows, which an adapter's own overwrite
    word,
    token_stride,
    width,
    depth,
    padded_depth,
):
    """The grid is [tokens]."""
    token = tl.program_id(0).to(tl.int64)
    table = tl.load(tables + token)
    if table == 0:
        return
    record, index = table.to(tables.dtype) + word, tl.load(indices + token * token_stride)
    row = tl.where(index > 0, tl.minimum(index, width - 1), 0).to(tl.int64)  # NaN is 0
    _, low_rank, stride = _read_step(step)
    rank = tl.load(record + _RANK).to(tl.int32)
    for first in range(0, rank, TILE_RANK):
        ranks = first + tl.arange(0, TILE_RANK)
        values = tl.load(_floats(record + _DOWN) + row * rank + ranks)
        tl.store(low_rank + token * stride + ranks, values)
    count = tl.load(record + _ROW_PIECES)
    if count > 0:
        own = tl.load(record + _ROWS).to(tl.pointer_type(tl.float16)) + row * count * padded_depth
        scale = tl.load(_floats(record + _ROW_SCALES) + row)
        for start in range(0, depth, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            inside = columns < depth
            numbers = tl.load(own + columns, inside, 0.0).to(tl.float32)
            rest = tl.load(own + padded_depth + columns, inside & (count == 2), 0.0).to(tl.float32)
            tl.store(outputs + token * depth + columns, (numbers + rest) * scale, inside)


@triton.jit(do_not_specialize=["token_count", "parts"])
def expand(step, tiles, order, projections, outputs, bias, token_count, parts, row_width):
    """`outputs` are [token_count, row_width], and `bias` is [row_width] or None. The grid is
    [programs that take turns with the tiles, tiles of the widest projection, projections]."""
    tile_count, low_rank, stride = _read_step(step)
    projection = projections + 3 * tl.program_id(2)
    word, start, width = tl.load(projection), tl.load(projection + 1), tl.load(projection + 2)
    if tl.program_id(1) * TILE_WIDTH >= width:
        return
    low_rank += tl.program_id(2) * parts * stride * token_count
    columns = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :]
    inside = columns < width
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        record, tokens, is_token = _read_tile(tiles, order, tile, word)
        rank = tl.load(record + _RANK).to(tl.int32)
        if rank > 0:
            total = tl.zeros([TILE_TOKENS, TILE_WIDTH], tl.float32)
            for first in range(0, rank, TILE_RANK):
                ranks = first + tl.arange(0, TILE_RANK)
                own = low_rank + tokens[:, None] * stride + ranks[None, :]
                values = tl.zeros([TILE_TOKENS, TILE_RANK], tl.float32)
                for part in range(parts):
                    values += tl.load(own + part * stride * token_count)
                up = tl.load(_floats(record + _UP) + ranks[:, None] * width + columns, inside, 0.0)
                total = tl.dot(values, up, total, input_precision="ieee")
            targets = outputs + tokens[:, None] * row_width + start + columns
            total += tl.load(targets, is_token[:, None] & inside, 0.0)
            if tl.load(record + _GAINS) != 0:
                gains = tl.load(_floats(record + _GAINS) + columns, inside, 0.0)
                if bias is None:
                    total *= gains
                else:
                    added = tl.load(bias + start + columns, inside, 0.0)
                    total = (total - added) * gains + added
            tl.store(targets, total, is_token[:, None] & inside)
