"""Triton kernels for rows of logits: their summary in one pass, and a draw without a sort."""

import triton
import triton.language as tl


@triton.jit
def reduce_blocks(
    logits,
    maxima,  # [rows, BLOCKS]
    sums,  # [rows, BLOCKS], of exp(logit - the block's maximum)
    stride,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    EACH: tl.constexpr,
):
    """The grid is [rows, BLOCKS / EACH]."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * EACH + tl.arange(0, EACH)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(logits + row * stride + ids, ids < SIZE, float("-inf"))
    peaks = tl.max(values, 1)
    total = tl.sum(tl.exp(values - tl.maximum(peaks, -3e38)[:, None]), 1)  # -inf less -inf is NaN
    tl.store(maxima + row * BLOCKS + blocks, peaks, blocks < BLOCKS)
    tl.store(sums + row * BLOCKS + blocks, total, blocks < BLOCKS)


@triton.jit(do_not_specialize=["count"])
def pick_best(
    logits,
    maxima,
    sums,
    best,  # [rows, count]
    best_ids,
    log_sums,  # [rows]
    stride,
    count,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Finds the top-k one token at a time, reading only the block with the largest logit left."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCKS)
    is_open = blocks < BLOCKS
    peaks = tl.load(maxima + row * BLOCKS + blocks, is_open, float("-inf"))
    totals = tl.load(sums + row * BLOCKS + blocks, is_open, 0.0)
    tl.store(log_sums + row, tl.log(tl.sum(totals * tl.exp(peaks - tl.max(peaks, 0)), 0)))
    last, last_id = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
    for place in range(count):
        value = tl.max(peaks, 0)
        # Ties go to the lower id. With a NaN nothing is equal, and the id is still a token's.
        block = tl.min(tl.where(is_open & (peaks == value), blocks, BLOCKS - 1), 0)
        ids = block * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(logits + row * stride + ids, ids < SIZE, float("-inf"))
        left = ((values < last) | ((values == last) & (ids > last_id))) & (ids < SIZE)
        last, last_id = value, tl.min(tl.where(left & (values == value), ids, SIZE - 1), 0)
        left &= ids != last_id
        peaks = tl.where(blocks == block, tl.max(tl.where(left, values, float("-inf")), 0), peaks)
        is_open &= (blocks != block) | (tl.max(left.to(tl.int32), 0) > 0)
        tl.store(best + row * count + place, last)
        tl.store(best_ids + row * count + place, last_id)


@triton.jit
def draw(
    logits,
    peaks,  # [rows]
    settings,  # [rows, 4]: 1 / temperature for the truncation and for the draw, top-p, log min-p
    keys,  # [rows], of the noise
    tokens,  # [rows]; -1 where none is possible
    stride,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """Gumbel-max inside the nucleus. The winner among all tokens stands if the mass ahead of it is
    under top-p. If not, only the tokens ahead of it compete again, with the same noise. That finds
    the winner within the nucleus, in about 1 - log(top-p) rounds."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    peak, key = tl.load(peaks + row), tl.load(keys + row)
    cut_factor, draw_factor = tl.load(settings + row * 4), tl.load(settings + row * 4 + 1)
    top_p, floor = tl.load(settings + row * 4 + 2), tl.load(settings + row * 4 + 3)
    pivot, token = tl.full([], float("-inf"), tl.float32), tl.full([], -1, tl.int32)
    searching = (tl.abs(peak) < float("inf")).to(tl.int32)
    while searching > 0:
        leads, leaders = tl.full([CHUNK], float("-inf"), tl.float32), tl.zeros([CHUNK], tl.int32)
        for first in range(0, SIZE, CHUNK):
            ids = first + tl.arange(0, CHUNK)
            values = tl.load(logits + ids, ids < SIZE, float("-inf"))
            bits = tl.randint(key, ids).to(tl.uint32, bitcast=True)
            uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
            # -log(1 - u), by its series where float32 would round 1 - u: the far tail needs those.
            series = uniform * (1 + uniform * (0.5 + uniform / 3))
            wait = tl.where(uniform < 0.01, series, -tl.log(1 - uniform))
            is_ahead = (values > pivot) | ((values == pivot) & (ids < token))
            competes = is_ahead & ((values - peak) * cut_factor >= floor)
            noisy = tl.where(competes, (values - peak) * draw_factor - tl.log(wait), float("-inf"))
            leaders, leads = tl.where(noisy > leads, ids, leaders), tl.maximum(leads, noisy)
        token = tl.min(tl.where(leads == tl.max(leads, 0), leaders, SIZE - 1), 0)
        pivot = tl.load(logits + token)
        searching = tl.full([], 0, tl.int32)
        if top_p < 1:
            ahead, whole = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
            for first in range(0, SIZE, CHUNK):
                ids = first + tl.arange(0, CHUNK)
                values = tl.load(logits + ids, ids < SIZE, float("-inf"))
                weights = tl.exp((values - peak) * cut_factor)
                is_ahead = (values > pivot) | ((values == pivot) & (ids < token))
                ahead += tl.where(is_ahead, weights, 0.0)
                whole += weights
            mass = tl.sum(ahead, 0)
            searching = ((mass > 0) & (mass >= top_p * tl.sum(whole, 0))).to(tl.int32)
    tl.store(tokens + row, token)
