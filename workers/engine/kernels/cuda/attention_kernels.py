"""The Triton attention kernel: one launch for a whole step, reading keys and values in their slots.

A program handles one key-value head and one tile of a segment's (token, query head) pairs, so the
heads of a group share each load. Slots outside the segment's context hold garbage, and are never
read.
"""

import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

# A tile's columns: its segment's first packed row, count of new tokens, first new position and
# offset in `slots`; then the tile's first pair.
TILE_COLUMNS = tl.constexpr(5)


@triton.jit(do_not_specialize=["window"])  # type: ignore[untyped-decorator]
def attend(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    queries,  # [tokens, KV_HEADS * GROUP, DIM]
    keys,  # [pool, KV_HEADS, DIM]
    values,  # [pool, KV_HEADS, VALUE_DIM]
    outputs,  # [tokens, KV_HEADS * GROUP, VALUE_DIM]
    tiles,  # [tiles, TILE_COLUMNS]
    slots,  # all segments' slots, one after the other
    scale,
    softcap,
    window,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    CAPPED: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    tile, kv_head = tiles + tl.program_id(0) * TILE_COLUMNS, tl.program_id(1)
    first_row, new_count, start = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    context, first_pair = slots + tl.load(tile + 3), tl.load(tile + 4)

    # Padding repeats the last pair, so that every row sees at least one key.
    pairs = first_pair + tl.arange(0, TILE_PAIRS)
    real = pairs < new_count * GROUP
    pairs = tl.minimum(pairs, new_count * GROUP - 1)
    positions = start + pairs // GROUP
    rows = ((first_row + pairs // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP
    dims, value_dims = tl.arange(0, PADDED_DIM), tl.arange(0, PADDED_VALUE_DIM)
    in_dim, in_value_dim = dims[None, :] < DIM, value_dims[None, :] < VALUE_DIM
    query = tl.load(queries + rows[:, None] * DIM + dims[None, :], in_dim, 0.0)

    # The softmax runs along: `total` and `output` are relative to the largest score so far.
    peak = tl.full([TILE_PAIRS], -1e30, tl.float32)  # finite, as a tile may hide a whole row
    total = tl.zeros([TILE_PAIRS], tl.float32)
    output = tl.zeros([TILE_PAIRS, PADDED_VALUE_DIM], tl.float32)
    begin = tl.maximum(start + first_pair // GROUP - window + 1, 0)
    end = start + tl.minimum((first_pair + TILE_PAIRS - 1) // GROUP + 1, new_count)
    for first_key in range(begin, end, TILE_KEYS):
        places = first_key + tl.arange(0, TILE_KEYS)
        inside = places < end
        # A pool can hold more than 2**31 numbers.
        cells = tl.load(context + places, inside, 0).to(tl.int64)[:, None] * KV_HEADS + kv_head
        key = tl.load(keys + cells * DIM + dims[None, :], inside[:, None] & in_dim, 0.0)
        # By default Triton would round float32 operands to TF32.
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distances = positions[:, None] - places[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value = tl.load(
            values + cells * VALUE_DIM + value_dims[None, :], inside[:, None] & in_value_dim, 0.0
        )
        output = tl.dot(
            weights.to(value.dtype), value, output * shrink[:, None], input_precision="ieee"
        )
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak

    result = (output / total[:, None]).to(outputs.dtype.element_ty)
    targets = outputs + rows[:, None] * VALUE_DIM + value_dims[None, :]
    tl.store(targets, result, real[:, None] & in_value_dim)
