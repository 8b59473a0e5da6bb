"""Elementary functions of vectors, and the loads and stores for a row's last vector."""

import math
from typing import Any

import numpy as np

from logprobe_workers.engine.kernels.x86.compiling import inlined
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    as_exponent,
    fma,
    lane,
    load,
    load_masked,
    offset,
    splat,
    store,
    store_masked,
    where_less,
)

_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding 1.5 * 2**23 rounds to an integer and leaves it in the lowest bits; 127 is float32's bias.
_ROUNDER = 1.5 * 2**23 + 127
_SERIES = tuple(1 / math.factorial(power) for power in range(7, -1, -1))
# Each is a polynomial in the square of its argument, highest power first.
_ATANH_SERIES = tuple(2 / (2 * power + 1) for power in range(7, -1, -1))  # of 2 atanh(x) / x
_TANH_SERIES = (-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)  # of tanh(x) / x
_ERF_SERIES = tuple(  # of erf(x) / x
    2 / math.pi**0.5 * (-1) ** power / math.factorial(power) / (2 * power + 1)
    for power in range(9, -1, -1)
)
# erfc(x) exp(x**2) for x from 1 to 4, as a polynomial in 1 / x - 5 / 8.
_ERFC_FIT = tuple(
    np.polynomial.Chebyshev.interpolate(
        np.vectorize(lambda t: math.erfc(1 / (t + 5 / 8)) * math.exp((t + 5 / 8) ** -2)),
        deg=8,
        domain=[-3 / 8, 3 / 8],
    )
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
    .tolist()
)


@inlined
def exp(x: Any) -> Any:
    """e**x for x <= 0, to about float32's last bit. Below -87, where normal floats end, it is 0."""
    rounded = fma(x, splat(_LOG2_E), splat(_ROUNDER))
    power = rounded - splat(_ROUNDER)
    rest = fma(power, splat(-_LN2_LOW), fma(power, splat(-_LN2_HIGH), x))
    return where_less(x, splat(-87), splat(0), _polynomial(_SERIES, rest) * as_exponent(rounded))


@inlined
def sigmoid(x: Any) -> Any:
    decay = exp(_minus_magnitude(x))
    return where_less(x, splat(0), decay, splat(1)) / (splat(1) + decay)


@inlined
def tanh(x: Any) -> Any:
    minus = _minus_magnitude(x)
    decay = exp(minus + minus)
    far = _with_sign((splat(1) - decay) / (splat(1) + decay), x)
    return where_less(splat(-0.35), minus, x * _polynomial(_TANH_SERIES, x * x), far)


@inlined
def erf(x: Any) -> Any:
    minus = maximum(_minus_magnitude(x), splat(-4))  # from there on it rounds to 1
    rest = _polynomial(_ERFC_FIT, splat(-1) / minus - splat(5 / 8)) * exp(splat(0) - x * x)
    near = x * _polynomial(_ERF_SERIES, x * x)
    return where_less(splat(-1), minus, near, _with_sign(splat(1) - rest, x))


@inlined
def softplus(x: Any) -> Any:
    decay = exp(_minus_magnitude(x))
    ratio = decay / (splat(2) + decay)  # log(1 + decay) is 2 atanh(ratio)
    return fma(ratio, _polynomial(_ATANH_SERIES, ratio * ratio), maximum(x, splat(0)))


@inlined
def _polynomial(coefficients: Any, x: Any) -> Any:
    result = splat(coefficients[0])
    for index in range(1, len(coefficients)):
        result = fma(result, x, splat(coefficients[index]))
    return result


@inlined
def _minus_magnitude(x: Any) -> Any:
    return where_less(x, splat(0), x, splat(0) - x)


@inlined
def _with_sign(magnitude: Any, x: Any) -> Any:
    return where_less(x, splat(0), splat(0) - magnitude, magnitude)


@inlined
def maximum(left: Any, right: Any) -> Any:
    return where_less(left, right, right, left)


@inlined
def sum_lanes(vector: Any) -> Any:
    """The sum of the lanes, in float64."""
    result = 0.0
    for index in range(LANES):
        result += lane(vector, index)
    return result


@inlined
def load_some(pointer: Any, count: int) -> Any:
    """Loads at most `count` lanes, and zeros after them."""
    return load(pointer) if count >= LANES else load_masked(pointer, count)


@inlined
def store_some(pointer: Any, vector: Any, count: int) -> None:
    if count >= LANES:  # before AVX-512 a masked store is slow
        store(pointer, vector)
    else:
        store_masked(pointer, vector, count)


@inlined
def copy_row(source: Any, target: Any, count: int) -> None:
    """Copies `count` values, and converts them between the pointers' types."""
    for at in range(0, count, LANES):
        store_some(offset(target, at), load_some(offset(source, at), count - at), count - at)


@inlined
def copy_padded(source: Any, target: Any, count: int) -> None:
    """Copies `count` values, and fills the last vector with zeros."""
    for at in range(0, count, LANES):
        store(offset(target, at), load_some(offset(source, at), count - at))
