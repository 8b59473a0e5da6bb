"""Float32 matrix products through oneDNN, which on many CPUs is far ahead of torch's default."""

import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from workers.engine.compact_linear import CompactLinear

_FEW_ROWS = 48  # up to here, reading the weight takes longer than the arithmetic


class PrepackedLinear(nn.Module):
    """A linear layer whose weight is laid out once for oneDNN's kernels."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        weight = weight.detach().contiguous()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        self._bias = None if bias is None else bias.detach().clone()
        self._compact = CompactLinear.if_lossless(weight, self._bias)
        self._few_values = 0 if self._compact is None else _FEW_ROWS * weight.shape[1]
        self._unary = torch.ops.mkldnn._linear_pointwise.default
        self._binary = torch.ops.mkldnn._linear_pointwise.binary

    def forward(self, inputs: Tensor) -> Tensor:
        if compact := self._compact_for(inputs):
            return compact(inputs)
        outputs: Tensor = self._unary(inputs, self._packed, self._bias, "none", [], "")
        return outputs

    def added_to(self, other: Tensor, inputs: Tensor) -> Tensor:
        if compact := self._compact_for(inputs):
            return compact.added_to(other, inputs)
        outputs: Tensor = self._binary(inputs, other, self._packed, self._bias, "add")
        return outputs

    def _compact_for(self, inputs: Tensor) -> CompactLinear | None:
        return self._compact if inputs.numel() <= self._few_values else None


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs @ weight.T, for a weight that is used once."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        inputs, weight, None, "none", [], ""
    )
    return outputs


@cache
@torch.inference_mode()
def speed_up() -> float:
    """How many times faster than the stock operation oneDNN is here; 0 if absent or wrong."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(1024, 512, generator=generator)
    inputs = torch.randn(128, 512, generator=generator)
    try:
        layer = PrepackedLinear(weight, None)
        if not torch.allclose(layer(inputs), inputs @ weight.T, atol=1e-3):
            return 0
    except (AttributeError, RuntimeError):
        return 0
    # Taking turns, and the best of many, keeps a busy machine from deciding the matter.
    rounds = [
        (_seconds(lambda: nn.functional.linear(inputs, weight)), _seconds(lambda: layer(inputs)))
        for _ in range(30)
    ]
    stock, own = map(min, zip(*rounds, strict=True))
    return float(stock / own)


def _seconds(operation: Callable[[], Tensor]) -> float:
    began = time.perf_counter()
    operation()
    return time.perf_counter() - began
