"""Replacements for linear layers: faster ones on CPU, and a head that outputs float32."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class PrepackedLinear(nn.Module):
    """A float32 linear layer whose weight is laid out once for oneDNN's kernels."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), None)
        self._bias = None if bias is None else bias.detach().clone()

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            inputs, self._packed, self._bias, "none", [], ""
        )
        return outputs


class Float32Projection(nn.Module):
    """Half-precision logits near 20 are up to 0.125 apart, so the head must not round to them."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight if linear.weight.is_cuda else linear.weight.detach().float()
        self._bias = None if linear.bias is None else linear.bias.detach().float()

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.is_cuda:
            return nn.functional.linear(inputs.float(), self.weight, self._bias)
        rows = torch.mm(inputs.flatten(0, -2), self.weight.T, out_dtype=torch.float32)
        logits = rows.unflatten(0, inputs.shape[:-1])
        return logits if self._bias is None else logits.add_(self._bias)


def widen_head(model: Any) -> None:
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear) and head.weight.dtype != torch.float32:
        model.set_output_embeddings(Float32Projection(head))


def prepack_linears(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                setattr(parent, name, PrepackedLinear(layer.weight, layer.bias))
            elif type(layer) is Conv1D:  # GPT-2 keeps its weights transposed
                setattr(parent, name, PrepackedLinear(layer.weight.T, layer.bias))


@torch.inference_mode()
def prepacking_pays() -> bool:
    """Whether oneDNN is present, right, and about as fast as the stock operation or faster."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(2048, 1024, generator=generator)
    inputs = torch.randn(32, 1024, generator=generator)
    try:
        layer = PrepackedLinear(weight, None)
        if not torch.allclose(layer(inputs), inputs @ weight.T, atol=1e-3):
            return False
    except (AttributeError, RuntimeError):
        return False
    stock = _best_time(lambda: nn.functional.linear(inputs, weight))
    return _best_time(lambda: layer(inputs)) < 1.1 * stock


def _best_time(operation: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(20):
        began = time.perf_counter()
        operation()
        times.append(time.perf_counter() - began)
    return min(times)
