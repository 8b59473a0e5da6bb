"""Triton kernels that truncate rows of logits and draw from them.

All three begin with the same arguments:
    logits    [rows, SIZE]
    peaks     [rows], the largest logit
    settings  [rows, 5], float64: 1 / temperature for the truncation and for the draw, the log of
              min-p, top-k and top-p
    cuts      [rows], the lowest logit that top-k and top-p keep
    last_ids  [rows], the highest id that they keep of the tokens with that logit
"""

import triton
import triton.language as tl

from logprobe_workers.engine.kernels.cuda.head_kernels import unspecialised
from logprobe_workers.engine.kernels.reference import noise

COLUMNS = tl.constexpr(5)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # of the finite floats
INCREMENT = tl.constexpr(int(noise.INCREMENT))
FIRST_MULTIPLIER, SECOND_MULTIPLIER = (tl.constexpr(int(factor)) for factor in noise.MULTIPLIERS)


@unspecialised
def find_cut(
    logits,
    peaks,
    settings,
    cuts,
    last_ids,
    scratch,  # [rows, 2, SIZE], unless no row is cut
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * SIZE
    scratch += row * 2 * SIZE
    settings += row * COLUMNS
    peak, factor = tl.load(peaks + row), tl.load(settings).to(tl.float32)
    top_k, top_p = tl.load(settings + 3), tl.load(settings + 4)
    cut, last_id = tl.full([], LOWEST, tl.float32), tl.full([], SIZE, tl.int32)
    # How many tokens have the cut's logit, and how many of them stay.
    tied, kept = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    if tl.abs(peak) < float("inf"):
        if top_k < SIZE:
            floor = tl.where(top_k == 1, peak, cut)
            cut, tied, kept = _select(logits, scratch, floor, top_k, peak, 0.0, SIZE, CHUNK)
        if top_p < 1:
            mass = _mass_from(logits, SIZE, cut, peak, factor, CHUNK)
            mass -= (tied - kept) * tl.exp(tl.where(tied > kept, cut - peak, 0.0) * factor).to(
                tl.float64
            )
            # All tokens below this together hold less than top-p drops.
            floor = peak + tl.log((0.5 * (1 - top_p) * mass / SIZE).to(tl.float32)) / factor
            floor = tl.maximum(floor, cut)
            higher, tied, fewer = _select(
                logits, scratch, floor, top_p * mass, peak, factor, SIZE, CHUNK
            )
            kept = tl.where((higher == cut) & (kept > 0), tl.minimum(kept, fewer), fewer)
            cut = higher
        if kept < tied:
            last_id = _id_of_tie(logits, cut, kept, SIZE, CHUNK)
    tl.store(cuts + row, cut)
    tl.store(last_ids + row, last_id)


@triton.jit
def _select(logits, scratch, floor, needed, peak, factor, SIZE: tl.constexpr, CHUNK: tl.constexpr):
    """Finds the fewest best logits from `floor` up whose weights reach what is needed. With a
    factor of 0 each weighs 1. Returns the lowest of them, how many tokens have it, and how many of
    those are needed. Each round halves the candidates' range, and copies those that are left."""
    count, low, high = _copy_side(logits, SIZE, scratch, floor, True, CHUNK)
    half = tl.full([], 0, tl.int32)
    while low < high:
        source, middle = scratch + half * SIZE, 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, high)
        above = _mass_from(source, count, middle, peak, factor, CHUNK)
        goes_up = above >= needed
        needed -= tl.where(goes_up, 0.0, above)
        half = 1 - half
        count, low, high = _copy_side(source, count, scratch + half * SIZE, middle, goes_up, CHUNK)
    each = tl.maximum(tl.exp((low - peak) * factor), 1e-37).to(tl.float64)
    kept = tl.minimum(tl.maximum(tl.ceil(needed / each), 1.0), count.to(tl.float64))
    return low, count, kept.to(tl.int32)


@triton.jit
def _mass_from(source, count, floor, peak, factor, CHUNK: tl.constexpr):
    """The total weight of the values from `floor` up, as a float64."""
    sums = tl.zeros([CHUNK], tl.float32)
    for begin in range(0, count, CHUNK):
        places = begin + tl.arange(0, CHUNK)
        values = tl.load(source + places, places < count, float("-inf"))
        gaps = tl.where(values >= floor, values - peak, 0.0)  # -inf times 0 is NaN
        sums += tl.where(values >= floor, tl.exp(gaps * factor), 0.0)
    return tl.sum(sums.to(tl.float64), 0)


@triton.jit
def _copy_side(source, count, target, split, is_upper, CHUNK: tl.constexpr):
    """Copies the values from `split` up, or else those below it, in their order. Returns their
    number, the lowest and the highest."""
    copied = tl.full([], 0, tl.int32)
    lows = tl.full([CHUNK], float("inf"), tl.float32)
    highs = tl.full([CHUNK], float("-inf"), tl.float32)
    tl.debug_barrier()  # every thread has read what is overwritten here
    for begin in range(0, count, CHUNK):
        places = begin + tl.arange(0, CHUNK)
        values = tl.load(source + places, places < count, 0.0)
        stays = ((values >= split) == is_upper) & (places < count)
        tl.store(target + copied + tl.cumsum(stays.to(tl.int32), 0) - 1, values, stays)
        copied += tl.sum(stays.to(tl.int32), 0)
        lows = tl.where(stays, tl.minimum(lows, values), lows)
        highs = tl.where(stays, tl.maximum(highs, values), highs)
    tl.debug_barrier()  # other threads read the copies
    return copied, tl.min(lows, 0), tl.max(highs, 0)


@triton.jit
def _id_of_tie(logits, value, number, SIZE: tl.constexpr, CHUNK: tl.constexpr):
    """The id of the token that is the `number`-th, from 1, to have this logit."""
    before = tl.zeros([CHUNK], tl.int32)  # counts the tokens before it
    for begin in range(0, SIZE, CHUNK):
        ids = begin + tl.arange(0, CHUNK)
        ties = (tl.load(logits + ids, ids < SIZE, float("-inf")) == value).to(tl.int32)
        before += (tl.cumsum(ties, 0) < number).to(tl.int32)
        number -= tl.sum(ties, 0)
    return tl.sum(before, 0)


@unspecialised
def weigh_blocks(
    logits,
    peaks,
    settings,
    cuts,
    last_ids,
    masses,  # [rows, BLOCKS]
    weights,  # [rows, SIZE]
    keeps_weights,  # not a constexpr: another binary might sum the masses in another order
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    EACH: tl.constexpr,
):
    """The grid is [rows, BLOCKS / EACH]."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * EACH + tl.arange(0, EACH)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    own = _weights(logits, peaks, settings, cuts, last_ids, row, ids, SIZE)
    tl.store(masses + row * BLOCKS + blocks, tl.sum(own, 1), blocks < BLOCKS)
    if keeps_weights != 0:
        tl.store(weights + row * SIZE + ids, own, ids < SIZE)


@unspecialised
def draw(
    logits,
    peaks,
    settings,
    cuts,
    last_ids,
    masses,
    keys,  # [rows], of the noise
    tokens,  # [rows]; -1 where none is possible
    totals,  # [rows], what the weights are divided by to give probabilities
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCKS)
    key = tl.load(keys + row).to(tl.uint64, bitcast=True)
    own = tl.load(masses + row * BLOCKS + blocks, blocks < BLOCKS, 0.0)
    total = tl.sum(own.to(tl.float64), 0)
    first, places = _winner(own, blocks, key, BLOCK + blocks) * BLOCK, tl.arange(0, BLOCK)
    weights = _weights(logits, peaks, settings, cuts, last_ids, row, first + places, SIZE)
    tl.store(tokens + row, tl.where(total > 0, first + _winner(weights, places, key, places), -1))
    tl.store(totals + row, tl.where(total > 0, total, 1.0))


@triton.jit
def _weights(logits, peaks, settings, cuts, last_ids, row, ids, SIZE: tl.constexpr):
    """The tokens' probabilities times a common factor. All are 0 unless the peak is finite."""
    settings += row * COLUMNS
    peak = tl.load(peaks + row)
    cut = tl.where(tl.abs(peak) < float("inf"), tl.load(cuts + row), float("nan"))
    values = tl.load(logits + row * SIZE + ids, ids < SIZE, float("-inf"))
    stays = (values > cut) | ((values == cut) & (ids <= tl.load(last_ids + row)))
    gaps = tl.where(stays, values, 0.0) - tl.where(stays, peak, 0.0)
    stays &= gaps * tl.load(settings).to(tl.float32) >= tl.load(settings + 2).to(tl.float32)
    return tl.where(stays, tl.exp(gaps * tl.load(settings + 1).to(tl.float32)), 0.0)


@triton.jit
def _winner(weights, places, key, counters):
    """Gumbel noise is -log(-log(u)), so the largest weight / -log(u) wins."""
    scores = weights.to(tl.float64) / -tl.log(uniform(key, counters))
    return tl.max(tl.where(scores == tl.max(scores, 0), places, 0), 0)


@triton.jit
def uniform(key, counters):
    """`noise.uniform(noise.split_mix(key, counters))`."""
    bits = key + (counters + 1).to(tl.uint64) * INCREMENT
    bits = (bits ^ (bits >> 30)) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * SECOND_MULTIPLIER
    return (((bits ^ (bits >> 31)) >> 12).to(tl.float64) + 0.5) * 2.220446049250313e-16
