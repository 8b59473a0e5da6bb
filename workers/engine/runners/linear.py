"""Replacements for linear layers: faster ones on CPU, and a head that outputs float32."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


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
        logits: Tensor = rows.unflatten(0, inputs.shape[:-1])
        return logits if self._bias is None else logits.add_(self._bias)


def widen_head(model: Any) -> None:
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear) and head.weight.dtype != torch.float32:
        model.set_output_embeddings(Float32Projection(head))


@torch.no_grad()
def install_native_layers(model: nn.Module) -> None:
    from workers.engine.kernels.x86.linear import NativeLinear
    from workers.engine.kernels.x86.llama import fuse_llama_layers

    fuse_llama_layers(model)
    # Only parents are listed, so that each layer is freed as it is replaced.
    for parent in [module for module in model.modules() if module._modules]:
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                setattr(parent, name, NativeLinear(layer.weight, layer.bias))
            elif type(layer) is Conv1D:  # GPT-2 keeps its weights transposed
                setattr(parent, name, NativeLinear(layer.weight.T, layer.bias))
