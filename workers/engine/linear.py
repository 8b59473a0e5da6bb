"""Replacements for linear layers: faster ones on CPU, and a head that outputs float32."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workers.engine import onednn
from workers.engine.fused_llama import fuse_llama_layers
from workers.engine.onednn import PrepackedLinear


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
def prepack_linears(model: nn.Module) -> None:
    fuse_llama_layers(model)
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                setattr(parent, name, PrepackedLinear(layer.weight, layer.bias))
            elif type(layer) is Conv1D:  # GPT-2 keeps its weights transposed
                setattr(parent, name, PrepackedLinear(layer.weight.T, layer.bias))


def prepacking_pays() -> bool:
    # At a draw oneDNN still wins, since its layers can be fused.
    return onednn.speed_up() > 0.9
