"""Replaces a model's layers by the native ones, whose packed weights replace the originals."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from logprobe_workers.engine.kernels.x86.linear import NativeLinear
from logprobe_workers.engine.kernels.x86.llama import fuse_llama_layers


@torch.no_grad()
def install_native_layers(model: Any) -> None:
    fuse_llama_layers(model)
    head = model.get_output_embeddings()
    # Only parents are listed, so that each layer is freed as it is replaced.
    for parent in [module for module in model.modules() if module._modules]:
        for name, layer in list(parent.named_children()):
            if name == "dt_proj" or "forward" in vars(layer):
                continue  # Mamba reads that weight itself; a quantised layer also rounds its input
            if type(layer) is nn.Linear:
                setattr(parent, name, NativeLinear(layer.weight, layer.bias, layer is head))
            elif type(layer) is Conv1D:  # GPT-2 keeps its weights transposed
                setattr(parent, name, NativeLinear(layer.weight.T, layer.bias))
