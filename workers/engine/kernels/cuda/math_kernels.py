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
