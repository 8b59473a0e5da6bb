"""Triton kernels for rows of logits: their summary in one pass, and their moments."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from logprobe_workers.engine.kernels import distributions

UNDERFLOW = tl.constexpr(distributions.UNDERFLOW)


def unspecialised(function: Callable[..., None]) -> Any:
    """`triton.jit`, with one binary for all values and alignments of the arguments. Triton would
    lay out aligned rows differently from others, and so sum them in another order."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


@unspecialised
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


@unspecialised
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


@unspecialised
def exponentiate(
    scores,  # [rows, size]
    moments,  # [rows, 3]
    size,
    CHUNK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    scores += row * size
    masses = tl.zeros([CHUNK], tl.float32)
    firsts, seconds = masses, masses
    for begin in range(0, size, CHUNK):
        ids = begin + tl.arange(0, CHUNK)
        values = tl.load(scores + ids, ids < size, UNDERFLOW)
        values = tl.where(values < UNDERFLOW, UNDERFLOW, values)
        weights = tl.exp(values)
        tl.store(scores + ids, weights, ids < size)
        masses += weights
        firsts += weights * values
        seconds += weights * values * values
    mass = tl.sum(masses.to(tl.float64), 0)
    mean = tl.sum(firsts.to(tl.float64), 0) / mass
    tl.store(moments + row * 3, tl.log(mass))
    tl.store(moments + row * 3 + 1, mean)
    tl.store(moments + row * 3 + 2, tl.sum(seconds.to(tl.float64), 0) / mass - mean * mean)
