"""Elementwise functions that Triton lacks, built from operations that its interpreter has too."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    """Near zero it is Cephes' polynomial, since the quotient would cancel there."""
    square = x * x
    series = tl.fma(square, -5.70498872745e-3, 2.06390887954e-2)
    series = tl.fma(series, square, -5.37397155531e-2)
    series = tl.fma(series, square, 1.33314422036e-1)
    series = tl.fma(series, square, -3.33332819422e-1)
    decay = tl.exp(-2 * tl.abs(x))
    quotient = (1 - decay) / (1 + decay)
    far = tl.where(x < 0, -quotient, quotient)
    return tl.where(tl.abs(x) < 0.625, tl.fma(series * square, x, x), far)


@triton.jit
def softplus(x):
    """The quotient undoes the rounding of `1 + small`."""
    small = tl.exp(-tl.abs(x))
    kept = (1 + small) - 1
    log = tl.log(1 + small) * small / tl.where(kept == 0, 1.0, kept)
    return tl.where(x > 0, x, 0.0) + tl.where(kept == 0, small, log)


@triton.jit
def scale_for(peak):
    """The power of two that divides a row with this largest magnitude into float16's top range."""
    exponent = tl.maximum((peak.to(tl.int32, bitcast=True) >> 23 & 255) - 14, 1)
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def store_pieces(target, numbers, scale, mask, depth, PIECES: tl.constexpr):
    """Stores `numbers / scale` as float16, and `depth` further on what that rounding left."""
    # A power of two's reciprocal has the opposite exponent.
    numbers *= ((254 << 23) - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    first = numbers.to(tl.float16)
    tl.store(target, first, mask)
    if PIECES == 2:
        tl.store(target + depth, (numbers - first.to(tl.float32)).to(tl.float16), mask)


@triton.jit
def to_own(tables, token, word):
    """How many floats beyond a parameter's buffer the token's own values lie. A negative `word`
    says that the step has no adapters. That is no variant of a kernel, whose sums might differ."""
    table = tl.load(tables + token, word >= 0, 0)
    return tl.multiple_of(tl.load(table.to(tables.dtype) + word, table != 0, 0), 4)
