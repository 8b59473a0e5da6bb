"""The counter-based generator behind every backend's draws: SplitMix64 (Steele et al., 2014).

A draw's key is a hash of its seed, sample and position, and its numbers are hashes of the key and a
counter. These functions take arrays of uint64 in numpy, and scalars when the x86 kernels compile
them. The CUDA kernels repeat them in Triton.
"""

from typing import Any

import numpy as np
from numpy import uint64

from logprobe_workers.engine.batch import SamplingArrays
from logprobe_workers.engine.kernels.interface import Array

INCREMENT = uint64(0x9E3779B97F4A7C15)
MULTIPLIERS = uint64(0xBF58476D1CE4E5B9), uint64(0x94D049BB133111EB)


def split_mix(state: Any, counter: Any) -> Any:
    """The output with that number, from 0, of the generator that begins in `state`."""
    bits = state + (counter + uint64(1)) * INCREMENT
    bits = (bits ^ (bits >> uint64(30))) * MULTIPLIERS[0]
    bits = (bits ^ (bits >> uint64(27))) * MULTIPLIERS[1]
    return bits ^ (bits >> uint64(31))


def uniform(bits: Any) -> Any:
    """The upper 52 bits as a float64 strictly between 0 and 1."""
    return ((bits >> uint64(12)) + 0.5) * 2.0**-52


def keys(settings: SamplingArrays) -> Array:
    result = np.zeros(len(settings), uint64)
    for name in ("seed", "sample", "length"):
        result = split_mix(result, settings[name].astype(uint64))
    return result
