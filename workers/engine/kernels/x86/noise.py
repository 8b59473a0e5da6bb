"""numpy's `default_rng(SeedSequence(seed, spawn_key=(sample, length))).random`, inside a kernel.

Setting up that generator from Python takes longer than all the rest of a draw. Start-up compares
the draws with the reference's, which does use numpy.
"""

from typing import Any

import numpy as np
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
    for place in range(len(numbers)):
        high, low = _advance((high, low), step)
        folded, turn = high ^ low, high >> uint64(58)
        bits = (folded >> turn) | (folded << ((uint64(64) - turn) & uint64(63)))
        numbers[place] = np.int64(bits >> uint64(11)) * 2.0**-53


@inlined
def _add(left: Any, right: Any) -> Any:
    """Of 128-bit numbers as (high, low)."""
    low = left[1] + right[1]
    return left[0] + right[0] + uint64(low < right[1]), low


@inlined
def _advance(state: Any, step: Any) -> Any:
    high, low = state
    product = high * _PCG_LOW + low * _PCG_HIGH + high_product(low, _PCG_LOW), low * _PCG_LOW
    return _add(product, step)


@inlined
def _seed_words(seed: Any, sample: int, length: int) -> Any:
    entropy = uint32(seed), uint32(seed >> uint64(32)), uint32(0), uint32(0)
    pool, factor = np.empty(_POOL, uint32), uint32(0x43B0D7E5)
    for place in range(_POOL):
        pool[place], factor = _hash(entropy[place], factor, 0x931E8875)
    for source in range(_POOL + 2):
        for target in range(_POOL):
            if source != target:
                word = pool[source] if source < _POOL else uint32((sample, length)[source - _POOL])
                hashed, factor = _hash(word, factor, 0x931E8875)
                mixed = uint32(uint32(0xCA01F9DD) * pool[target] - uint32(0x4973F715) * hashed)
                pool[target] = mixed ^ (mixed >> uint32(16))
    words, factor = np.zeros(_POOL, uint64), uint32(0x8B51F9DD)
    for place in range(2 * _POOL):
        hashed, factor = _hash(pool[place % _POOL], factor, 0x58F38DED)
        words[place // 2] |= uint64(hashed) << uint64(32 * (place % 2))
    return words[0], words[1], words[2], words[3]


@inlined
def _hash(word: Any, factor: Any, multiplier: int) -> Any:
    """Returns the hash, and the factor for the next."""
    following = uint32(factor * uint32(multiplier))
    word = uint32(uint32(word ^ factor) * following)
    return uint32(word ^ (word >> uint32(16))), following
