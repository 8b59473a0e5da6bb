"""Elementary functions of vectors."""

import math
from typing import Any

from logprobe_workers.engine.kernels.x86.compiling import inlined
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    as_exponent,
    fma,
    lane,
    splat,
    where_less,
)

_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding 1.5 * 2**23 rounds to an integer and leaves it in the lowest bits; 127 is float32's bias.
_ROUNDER = 1.5 * 2**23 + 127
_SERIES = tuple(1 / math.factorial(power) for power in range(7, -1, -1))


@inlined
def exp(x: Any) -> Any:
    """e**x for x <= 0, to about float32's last bit. Below -87, where normal floats end, it is 0."""
    rounded = fma(x, splat(_LOG2_E), splat(_ROUNDER))
    power = rounded - splat(_ROUNDER)
    rest = fma(power, splat(-_LN2_LOW), fma(power, splat(-_LN2_HIGH), x))
    series = splat(_SERIES[0])
    for index in range(1, len(_SERIES)):
        series = fma(series, rest, splat(_SERIES[index]))
    return where_less(x, splat(-87), splat(0), series * as_exponent(rounded))


@inlined
def maximum(left: Any, right: Any) -> Any:
    return where_less(left, right, right, left)


@inlined
def max_lane(vector: Any) -> Any:
    result = lane(vector, 0)
    for index in range(1, LANES):
        result = max(result, lane(vector, index))
    return result


@inlined
def sum_lanes(vector: Any) -> Any:
    """The sum of the lanes, in float64."""
    result = 0.0
    for index in range(LANES):
        result += lane(vector, index)
    return result
