"""Triton kernels for attention that reads keys and values in their slots.

A program handles one key-value head and one tile of a segment's (token, query head) pairs, so the
heads of a group share each load. Slots outside the segment's context hold garbage, and are never
read. Scores are kept in base 2, which the hardware exponentiates directly.

Tensor cores multiply float16, so a head is stored as float16 pieces: the rounded numbers and, if
the pool has four bytes for each, what the rounding left. Two pieces carry 22 bits.

A pair's result does not depend on its tile. Blocks and spans of keys begin at fixed positions, each
span is summed from nothing, and spans are merged in order. A hidden key adds an exact zero. The
only sums along an axis are matrix products, whose order does not follow the tile's layout.
"""

import triton
import triton.language as tl

from logprobe_workers.engine.kernels import tiles
from logprobe_workers.engine.kernels.cuda.math_kernels import tanh

TILE_COLUMNS = tl.constexpr(tiles.TILE_COLUMNS)
LOG2_E = tl.constexpr(1.4426950408889634)
# Heads are stored divided by this, so float16 reaches a million. Beyond that the result is NaN.
HEADROOM = tl.constexpr(16.0)
REST_SCALE = tl.constexpr(2048.0)  # of a second piece, which would otherwise underflow
LOWEST = tl.constexpr(-1e30)  # finite, as a block may hide a whole row
WRITTEN = tl.constexpr(1024)  # numbers that one program of `write` takes from each tensor
# What a launch of `attend` does: everything, or one of the two halves of a split.
WHOLE, SUM_SPANS, MERGE_SPANS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _pieces(numbers):
    first = numbers.to(tl.float16)
    return first, ((numbers - first.to(tl.float32)) * REST_SCALE).to(tl.float16)


@triton.jit
def _store_heads(
    source, head_stride, target, HEADS: tl.constexpr, DIM: tl.constexpr, PIECES: tl.constexpr
):
    places = tl.program_id(1) * WRITTEN + tl.arange(0, WRITTEN)
    heads, dims, inside = places // DIM, places % DIM, places < HEADS * DIM
    first, rest = _pieces(tl.load(source + heads * head_stride + dims, inside) * (1 / HEADROOM))
    target += heads * (PIECES * DIM) + dims
    tl.store(target, first, inside)
    if PIECES == 2:
        tl.store(target + DIM, rest, inside)


@triton.jit
def write(
    new_queries,  # float32 [tokens, HEADS, DIM], with the strides below
    new_keys,
    new_values,
    queries,  # float16 [tokens, HEADS, PIECES, DIM]
    keys,  # float16 [pool, KV_HEADS, PIECES, DIM]
    values,
    slots,  # [tokens]
    query_token_stride,
    query_head_stride,
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PIECES: tl.constexpr,
):
    """Cuts new heads into pieces. The grid is [tokens, parts of a token]."""
    token = tl.program_id(0).to(tl.int64)
    cell = tl.load(slots + token) * (KV_HEADS * PIECES)
    _store_heads(
        new_queries + token * query_token_stride, query_head_stride,
        queries + token * (KV_HEADS * GROUP * PIECES * DIM), KV_HEADS * GROUP, DIM, PIECES,
    )  # fmt: skip
    new_keys += token * key_token_stride
    _store_heads(new_keys, key_head_stride, keys + cell * DIM, KV_HEADS, DIM, PIECES)
    new_values += token * value_token_stride
    _store_heads(
        new_values, value_head_stride, values + cell * VALUE_DIM, KV_HEADS, VALUE_DIM, PIECES
    )


@triton.jit
def _load_heads(pool, cells, dims, DIM: tl.constexpr, PIECES: tl.constexpr):
    """Both pieces as [cells, dims]. Where there is one piece, it is returned twice."""
    sources = pool + cells[:, None] * (PIECES * DIM) + dims[None, :]
    inside = dims[None, :] < DIM
    first = tl.load(sources, inside, 0.0)
    return first, tl.load(sources + DIM, inside, 0.0) if PIECES == 2 else first


@triton.jit
def _product(left, left_rest, right, right_rest, PIECES: tl.constexpr):
    """The small terms come first, since a tensor core truncates what it adds to a larger sum."""
    if PIECES == 2:
        small = tl.dot(left_rest, right, tl.dot(left, right_rest))
        product = tl.dot(left, right, small * (1 / REST_SCALE))
    else:
        product = tl.dot(left, right)
    return product


@triton.jit
def _merge(output, peak, total, span_output, span_peak, span_total):
    """Joins two online softmaxes. A `total` and an `output` are relative to their `peak`."""
    new_peak = tl.maximum(peak, span_peak)
    shrink, span_shrink = tl.exp2(peak - new_peak), tl.exp2(span_peak - new_peak)
    output = tl.fma(output, shrink[:, None], span_output * span_shrink[:, None])
    return output, new_peak, tl.fma(total, shrink, span_total * span_shrink)


@triton.jit(do_not_specialize=["table_stride", "window", "most_spans"])
def attend(
    queries,  # as `write` leaves these three
    keys,
    values,
    outputs,  # [tokens, KV_HEADS * GROUP, VALUE_DIM]
    span_outputs,  # [tokens, KV_HEADS * GROUP, most_spans, VALUE_DIM], in a split
    span_softmaxes,  # [tokens, KV_HEADS * GROUP, most_spans, 2]: peak and total
    tile_table,  # [tiles, TILE_COLUMNS]; a tile without tokens is unused
    slot_table,
    sinks,  # [KV_HEADS * GROUP]
    table_stride,
    window,
    most_spans,
    scale,
    softcap,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PIECES: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_VALUE_DIM: tl.constexpr,
    SPAN: tl.constexpr,
    PHASE: tl.constexpr,
):
    """The grid is [tiles, KV_HEADS * tiles of a value, programs that share a tile's spans]."""
    tile = tile_table + tl.program_id(0) * TILE_COLUMNS
    new_count = tl.load(tile + 1).to(tl.int32)
    if new_count == 0:
        return
    kv_head, value_tile = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS
    start, first_pair = tl.load(tile + 2).to(tl.int32), tl.load(tile + 4).to(tl.int32)
    context = slot_table + tl.load(tile + 3) * table_stride
    pairs = first_pair + tl.arange(0, TILE_PAIRS)
    real = pairs < new_count * GROUP
    pairs = tl.minimum(pairs, new_count * GROUP - 1)  # padding repeats the last pair
    positions, heads = start + pairs // GROUP, kv_head * GROUP + pairs % GROUP
    rows = (tl.load(tile) + pairs // GROUP) * (KV_HEADS * GROUP) + heads
    dims = tl.arange(0, TILE_DIM)
    value_dims = value_tile * TILE_VALUE_DIM + tl.arange(0, TILE_VALUE_DIM)
    inside = real[:, None] & (value_dims < VALUE_DIM)[None, :]
    query, query_rest = _load_heads(queries, rows, dims, DIM, PIECES)
    ones = tl.full([TILE_KEYS, 16], 1, tl.float16)

    begin = tl.maximum(start + first_pair // GROUP - window + 1, 0)
    end = start + tl.minimum((first_pair + TILE_PAIRS - 1) // GROUP + 1, new_count)
    # Within an image, a pair also sees later keys. Its window still reaches back from itself.
    seen_by_all = tl.load(tile + 5).to(tl.int32)
    last_keys, end = tl.maximum(positions, seen_by_all), tl.maximum(end, seen_by_all + 1)
    key_counts = window.to(tl.uint32) + (last_keys - positions).to(tl.uint32)
    output = tl.zeros([TILE_PAIRS, TILE_VALUE_DIM], tl.float32)
    peak, total = tl.full([TILE_PAIRS], LOWEST, tl.float32), tl.zeros([TILE_PAIRS], tl.float32)
    if SINKS:
        peak, total = tl.load(sinks + heads) * LOG2_E, total + 1
    for span in range(begin // SPAN + tl.program_id(2), tl.cdiv(end, SPAN), tl.num_programs(2)):
        saved = rows * most_spans + (span - begin // SPAN)
        saved_output = span_outputs + saved[:, None] * VALUE_DIM + value_dims[None, :]
        if PHASE == MERGE_SPANS:
            span_output = tl.load(saved_output, inside, 0.0)
            span_peak = tl.load(span_softmaxes + 2 * saved)
            span_total = tl.load(span_softmaxes + 2 * saved + 1)
        else:
            span_output = tl.zeros([TILE_PAIRS, TILE_VALUE_DIM], tl.float32)
            span_peak = tl.full([TILE_PAIRS], LOWEST, tl.float32)
            totals = tl.zeros([TILE_PAIRS, 16], tl.float32)  # in equal columns
            first_block = tl.maximum(span * SPAN, begin // TILE_KEYS * TILE_KEYS)
            for block in range(first_block, tl.minimum(span * SPAN + SPAN, end), TILE_KEYS):
                places = block + tl.arange(0, TILE_KEYS)
                # Outside the context the nearest key repeats. A pool can exceed 2**31 numbers.
                slots = tl.load(context + tl.minimum(tl.maximum(places, begin), end - 1))
                cells = slots.to(tl.int64) * KV_HEADS + kv_head
                key, key_rest = _load_heads(keys, cells, dims, DIM, PIECES)
                scores = _product(query, query_rest, key.T, key_rest.T, PIECES)
                if DIM > TILE_DIM:
                    for dim in range(TILE_DIM, DIM, TILE_DIM):
                        more, more_rest = _load_heads(queries, rows, dim + dims, DIM, PIECES)
                        key, key_rest = _load_heads(keys, cells, dim + dims, DIM, PIECES)
                        scores += _product(more, more_rest, key.T, key_rest.T, PIECES)
                if CAPPED:
                    scores = tanh(scores * (scale * HEADROOM * HEADROOM / softcap))
                    scores *= softcap * LOG2_E
                else:
                    scores *= scale * (HEADROOM * HEADROOM * LOG2_E)
                # Unsigned, a later key's distance exceeds any window.
                distances = (last_keys[:, None] - places[None, :]).to(tl.uint32)
                scores = tl.where(distances < key_counts[:, None], scores, float("-inf"))
                new_peak = tl.maximum(span_peak, tl.max(scores, 1))
                shrink, span_peak = tl.exp2(span_peak - new_peak)[:, None], new_peak
                weights, weights_rest = _pieces(tl.exp2(scores - new_peak[:, None]))
                value, value_rest = _load_heads(values, cells, value_dims, VALUE_DIM, PIECES)
                mixed = _product(weights, weights_rest, value, value_rest, PIECES)
                span_output = tl.fma(span_output, shrink, mixed)
                if PIECES == 2:
                    sums = tl.dot(weights, ones, tl.dot(weights_rest, ones) * (1 / REST_SCALE))
                else:
                    sums = tl.dot(weights, ones)
                totals = tl.fma(totals, shrink, sums)
            span_total = tl.max(totals, 1)
        if PHASE == SUM_SPANS:
            tl.store(saved_output, span_output, inside)
            tl.store(span_softmaxes + 2 * saved, span_peak, real & (value_tile == 0))
            tl.store(span_softmaxes + 2 * saved + 1, span_total, real & (value_tile == 0))
        else:
            output, peak, total = _merge(output, peak, total, span_output, span_peak, span_total)
    if PHASE != SUM_SPANS:
        result = output / (total * (1 / HEADROOM))[:, None]
        tl.store(outputs + rows[:, None] * VALUE_DIM + value_dims[None, :], result, inside)
