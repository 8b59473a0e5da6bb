"""Float32 products from weights stored in 16 bits, where that loses nothing.

Decoding is bound by reading the weights. Most checkpoints were saved in half precision, so their
float32 copies are half zeros. FBGEMM widens each stored weight in a register and computes in
float32, which gives the same products from half the bytes.
"""

import math

import torch
from torch import Tensor


class CompactLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, scale: float) -> None:
        scaled_bias = None if bias is None else bias * scale
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight * scale, scaled_bias)
        self._product = torch.ops.quantized.linear_dynamic_fp16.default
        self._unscale = 1 / scale

    @classmethod
    def if_lossless(cls, weight: Tensor, bias: Tensor | None) -> "CompactLinear | None":
        """None unless every weight survives bit for bit."""
        if torch.backends.quantized.engine not in ("x86", "fbgemm"):
            return None  # other backends may compute in half precision
        # A power of two changes no digit, and moves bfloat16's values into float16's range.
        exponent = math.frexp(weight.abs().max().item())[1]
        scale = 2.0 ** min(15 - exponent, 30)
        if not torch.equal((weight * scale).half().float().div_(scale), weight):
            return None
        try:
            return cls(weight, bias, scale)
        except (AttributeError, RuntimeError):
            return None

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._product(inputs, self._packed)
        return outputs.mul_(self._unscale)

    def added_to(self, other: Tensor, inputs: Tensor) -> Tensor:
        return torch.add(other, self._product(inputs, self._packed), alpha=self._unscale)
