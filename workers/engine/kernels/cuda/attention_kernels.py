"""Triton kernels for attention that reads keys and values in their slots.

A program handles one key-value head and one tile of a segment's (token, query head) pairs, so the
heads of a group share each load. Slots outside the segment's context hold garbage, and are never
read. Scores are kept in base 2, which the hardware exponentiates directly.
"""

import triton
import triton.language as tl

from logprobe_workers.engine.kernels import tiles

TILE_COLUMNS = tl.constexpr(tiles.TILE_COLUMNS)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def write(
    new_keys,  # [tokens, KV_HEADS, DIM], with the strides below
    new_values,
    keys,  # [pool, KV_HEADS, DIM]
    values,
    slots,  # [tokens]
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    KV_HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    cells = tl.load(slots + token) * KV_HEADS + heads
    dims = tl.arange(0, PADDED_DIM)[None, :]
    inside = (heads < KV_HEADS) & (dims < DIM)
    key = tl.load(new_keys + token * key_token_stride + heads * key_head_stride + dims, inside)
    tl.store(keys + cells * DIM + dims, key, inside)
    value_dims = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    in_value = (heads < KV_HEADS) & (value_dims < VALUE_DIM)
    source = new_values + token * value_token_stride + heads * value_head_stride
    tl.store(
        values + cells * VALUE_DIM + value_dims, tl.load(source + value_dims, in_value), in_value
    )


@triton.jit
def _load_heads(pool, cells, SIZE: tl.constexpr, PADDED: tl.constexpr):
    dims = tl.arange(0, PADDED)[None, :]
    if SIZE == PADDED:
        heads = tl.load(pool + cells * SIZE + dims)
    else:
        heads = tl.load(pool + cells * SIZE + dims, dims < SIZE, 0.0)
    return heads


@triton.jit
def _attend_span(
    output,
    peak,
    total,
    query,
    positions,
    keys,
    values,
    context,
    kv_head,
    begin,
    end,
    scale,
    softcap,
    window,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    CAPPED: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Adds keys to an online softmax: `total` and `output` are relative to the running maximum."""
    for first in range(begin, end, TILE_KEYS):
        places = first + tl.arange(0, TILE_KEYS)
        # Past the end the last key repeats. A pool can hold more than 2**31 numbers.
        slots = tl.load(context + tl.minimum(places, end - 1)).to(tl.int64)
        cells = slots[:, None] * KV_HEADS + kv_head
        key = _load_heads(keys, cells, DIM, PADDED_DIM)
        # By default Triton would round float32 operands to TF32.
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if CAPPED:
            scores = softcap * LOG2_E * (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1)  # tanh
        else:
            scores *= scale * LOG2_E
        if MASKED:
            distances = positions[:, None] - places[None, :]
            visible = (distances >= 0) & (distances < window) & (places < end)[None, :]
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        value = _load_heads(values, cells, VALUE_DIM, PADDED_VALUE_DIM)
        output = tl.dot(
            weights.to(value.dtype), value, output * shrink[:, None], input_precision="ieee"
        )
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak
    return output, peak, total


@triton.jit(do_not_specialize=["table_stride", "window"])
def attend(
    queries,  # [tokens, KV_HEADS * GROUP, DIM], with the strides below
    keys,  # [pool, KV_HEADS, DIM]
    values,  # [pool, KV_HEADS, VALUE_DIM]
    outputs,  # [tokens, KV_HEADS * GROUP, SPLITS, VALUE_DIM]
    log_totals,  # [tokens, KV_HEADS * GROUP, SPLITS], for `merge`
    tile_table,  # [tiles, TILE_COLUMNS]; a tile without tokens is unused
    slot_table,
    sinks,  # [KV_HEADS * GROUP]
    token_stride,
    head_stride,
    table_stride,
    window,
    scale,
    softcap,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    WINDOWED: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """The grid is [tiles, KV_HEADS, SPLITS]."""
    tile = tile_table + tl.program_id(0) * TILE_COLUMNS
    kv_head, split = tl.program_id(1), tl.program_id(2)
    new_count = tl.load(tile + 1).to(tl.int32)
    if new_count > 0:
        start, first_pair = tl.load(tile + 2).to(tl.int32), tl.load(tile + 4).to(tl.int32)
        context = slot_table + tl.load(tile + 3) * table_stride
        # Padding repeats the last pair, so that every row sees at least one key.
        pairs = first_pair + tl.arange(0, TILE_PAIRS)
        real = pairs < new_count * GROUP
        pairs = tl.minimum(pairs, new_count * GROUP - 1)
        positions = start + pairs // GROUP
        tokens, heads = tl.load(tile) + pairs // GROUP, kv_head * GROUP + pairs % GROUP
        dims = tl.arange(0, PADDED_DIM)[None, :]
        sources = queries + (tokens * token_stride + heads * head_stride)[:, None]
        query = tl.load(sources + dims, dims < DIM, 0.0)

        earliest = start + first_pair // GROUP
        begin = tl.maximum(earliest - window + 1, 0)
        end = start + tl.minimum((first_pair + TILE_PAIRS - 1) // GROUP + 1, new_count)
        if SPLITS > 1:
            share = tl.cdiv(tl.cdiv(end - begin, SPLITS), TILE_KEYS) * TILE_KEYS
            begin += split * share
            end = tl.minimum(end, begin + share)
        peak = tl.full([TILE_PAIRS], -1e30, tl.float32)  # finite, as a tile may hide a whole row
        total = tl.zeros([TILE_PAIRS], tl.float32)
        if SINKS:  # they belong to the first split alone
            peak = tl.where(split == 0, tl.load(sinks + heads) * LOG2_E, peak)
            total = tl.where(split == 0, total + 1, total)
        output = tl.zeros([TILE_PAIRS, PADDED_VALUE_DIM], tl.float32)
        if not WINDOWED and TILE_PAIRS > 16:  # keys that every row sees need no mask
            clear = tl.maximum(tl.minimum(earliest + 1, end) - begin, 0) // TILE_KEYS * TILE_KEYS
            output, peak, total = _attend_span(
                output, peak, total, query, positions, keys, values, context, kv_head,
                begin, begin + clear, scale, softcap, window,
                KV_HEADS, DIM, VALUE_DIM, PADDED_DIM, PADDED_VALUE_DIM, CAPPED, TILE_KEYS, False,
            )  # fmt: skip
            begin += clear
        output, peak, total = _attend_span(
            output, peak, total, query, positions, keys, values, context, kv_head,
            begin, end, scale, softcap, window,
            KV_HEADS, DIM, VALUE_DIM, PADDED_DIM, PADDED_VALUE_DIM, CAPPED, TILE_KEYS, True,
        )  # fmt: skip

        rows = (tokens * (KV_HEADS * GROUP) + heads) * SPLITS + split
        if SPLITS > 1:
            total = tl.maximum(total, 1e-30)  # a split may have had no keys
            tl.store(log_totals + rows, peak + tl.log2(total), real)
        value_dims = tl.arange(0, PADDED_VALUE_DIM)[None, :]
        result = (output / total[:, None]).to(outputs.dtype.element_ty)
        inside = real[:, None] & (value_dims < VALUE_DIM)
        tl.store(outputs + rows[:, None] * VALUE_DIM + value_dims, result, inside)


@triton.jit
def merge(
    parts,  # [tokens * heads, SPLITS, VALUE_DIM]
    log_totals,  # [tokens * heads, SPLITS]
    outputs,  # [tokens * heads, VALUE_DIM]
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
):
    row, dims = tl.program_id(0), tl.arange(0, PADDED_VALUE_DIM)
    places = row * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + places)
    weights = tl.exp2(logs - tl.max(logs, 0))
    part = _load_heads(parts, places[:, None], VALUE_DIM, PADDED_VALUE_DIM)
    result = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(
        outputs + row * VALUE_DIM + dims, result.to(outputs.dtype.element_ty), dims < VALUE_DIM
    )
