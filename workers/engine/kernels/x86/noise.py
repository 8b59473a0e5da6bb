"""numpy's `default_rng(SeedSequence(seed, spawn_key=(sample, length))).random`, inside a kernel.

Setting up that generator from Python takes longer than all the rest of a draw. Start-up compares
the draws with the reference's, which does use numpy.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem
from numpy import uint32, uint64

from logprobe_workers.engine.kernels.x86.compiling import inlined, serial
from logprobe_workers.engine.kernels.x86.simd import high_product

_POOL = 4
_PCG_HIGH, _PCG_LOW = uint64(0x2360ED051FC65DA4), uint64(0x4385DF649FCCF645)


@serial
def fill_uniform(seed: Any, sample: int, length: int, numbers: Any) -> None:
    state_high, state_low, stream_high, stream_low = _seed_words(seed, sample, length)
    one = uint64(1)
    step = (stream_high << one) | (stream_low >> uint64(63)), (stream_low << one) | one
    high, low = _advance(_add(step, (state_high, state_low)), step)
    for index in range(len(numbers)):
        high, low = _advance((high, low), step)
        folded, rotation = high ^ low, high >> uint64(58)
        bits = (folded >> rotation) | (folded << ((uint64(64) - rotation) & uint64(63)))
        numbers[index] = np.int64(bits >> uint64(11)) * 2.0**-53


@inlined
def _add(left: Any, right: Any) -> Any:
    """Adds two 128-bit numbers, each given as (high, low)."""
    low = left[1] + right[1]
    return left[0] + right[0] + uint64(low < right[1]), low


@inlined
def _advance(state: Any, step: Any) -> Any:
    high, low = state
    product = high * _PCG_LOW + low * _PCG_HIGH + high_product(low, _PCG_LOW), low * _PCG_LOW
    return _add(product, step)


@inlined
def _seed_words(seed: Any, sample: int, length: int) -> Any:
    """`SeedSequence.generate_state(4, uint64)`."""
    pool = uint32(seed), uint32(seed >> uint64(32)), uint32(0), uint32(0)
    factor = uint32(0x43B0D7E5)
    for index in range(_POOL):
        hashed, factor = _hash(pool[index], factor, 0x931E8875)
        pool = tuple_setitem(pool, index, hashed)
    for source in range(_POOL + 2):
        for target in range(_POOL):
            if source != target:
                word = pool[source] if source < _POOL else uint32((sample, length)[source - _POOL])
                hashed, factor = _hash(word, factor, 0x931E8875)
                mixed = uint32(uint32(0xCA01F9DD) * pool[target] - uint32(0x4973F715) * hashed)
                pool = tuple_setitem(pool, target, uint32(mixed ^ (mixed >> uint32(16))))
    words, factor = (uint64(0), uint64(0), uint64(0), uint64(0)), uint32(0x8B51F9DD)
    for index in range(_POOL):
        low, factor = _hash(pool[2 * index % _POOL], factor, 0x58F38DED)
        high, factor = _hash(pool[2 * index % _POOL + 1], factor, 0x58F38DED)
        words = tuple_setitem(words, index, uint64(low) | uint64(high) << uint64(32))
    return words


@inlined
def _hash(word: Any, factor: Any, multiplier: int) -> Any:
    """Returns the hash, and the factor for the next."""
    following = uint32(factor * uint32(multiplier))
    word = uint32(uint32(word ^ factor) * following)
    return uint32(word ^ (word >> uint32(16))), following
