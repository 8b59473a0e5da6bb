"""The tower's linear layers and attention, which are nearly all of its work and charge its run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from logprobe_workers.engine.kernels.interface import Backend, Context, Executable
from logprobe_workers.engine.kernels.program import Buffer, Linear, Matrix, Program, View
from logprobe_workers.engine.runners.stored_weights import stored
from logprobe_workers.engine.vision.run import spend

_ATTENTION = "logprobe_tower"
_ROWS_AT_ONCE = 8192  # of a product, whose kernel has scratch memory for each
_QUERIES_AT_ONCE = 2048  # a photograph can have 65,000 patches, which all see each other


def install_linear(model: nn.Module, backend: Callable[[], Backend]) -> None:
    """Gives the linear layers to the backend's executor, if it has one, which takes the weights.
    They then compute in the precision that `backend` has at the time.

    The convolution that embeds patches becomes a linear layer too. cuDNN would round its operands
    to ten bits, unless a setting of the whole process forbade that."""
    executor = None if (create := backend().executor) is None else create()
    for layer in list(filter(_embeds_patches, model.modules())):
        layer.as_linear = _as_linear(layer)
        vars(layer)["forward"] = partial(_convolve, layer)
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.register_forward_hook(_charge_product)
            if executor is not None:
                program = executor.compile(_linear_program(layer))
                vars(layer)["forward"] = partial(_linear, program, backend)
                layer._parameters["weight"] = None


def install_attention(model: Any) -> None:
    AttentionInterface.register(_ATTENTION, _attention)
    AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    model.set_attn_implementation(_ATTENTION)


def _embeds_patches(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Conv2d | nn.Conv3d)
        and layer.stride == layer.kernel_size
        and (layer.padding == "valid" or not any(layer.padding))
        and {layer.groups, *layer.dilation} == {1}
    )


def _as_linear(convolution: Any) -> nn.Linear:
    weight = convolution.weight.flatten(1)
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear._parameters = {"weight": weight, "bias": convolution.bias}
    return linear


def _convolve(convolution: Any, pixels: Tensor) -> Tensor:
    """[batch, channels, *axes] -> [batch, outputs, *patches along each axis]"""
    sizes = convolution.kernel_size
    for axis, size in enumerate(sizes, 2):
        pixels = pixels.unfold(axis, size, size)
    patches = pixels.movedim(1, 1 + len(sizes)).flatten(1 + len(sizes))
    outputs: Tensor = convolution.as_linear(patches)
    return outputs.movedim(-1, 1)


def _charge_product(_: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> None:
    spend(inputs[0].shape[-1] * outputs.numel())


def _linear_program(layer: nn.Linear) -> Program:
    sizes = layer.in_features, layer.out_features
    inputs, outputs = (View(Buffer(size), 0, (1, size), (size, 1)) for size in sizes)
    bias = None if layer.bias is None else layer.bias.detach()[None]
    node = Linear(outputs, (inputs,), Matrix(stored(layer.weight).detach()[None]), bias)
    return Program((inputs.buffer,), (node,), outputs.buffer)


def _linear(program: Executable, backend: Callable[[], Backend], inputs: Tensor) -> Tensor:
    context = Context(backend().precision)
    parts = [program([rows], context) for rows in inputs.flatten(0, -2).split(_ROWS_AT_ONCE)]
    return _joined(parts, dim=0).view(*inputs.shape[:-1], -1)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **others: Any,
) -> tuple[Tensor, None]:
    """PyTorch's attention, for some queries at a time. [batch, heads, patches, dim] -> [batch,
    patches, heads, dim]"""
    parts = []
    for first in range(0, query.shape[2], _QUERIES_AT_ONCE):
        own = ..., slice(first, first + _QUERIES_AT_ONCE), slice(None)
        mask = None if attention_mask is None else attention_mask[own]
        parts.append(sdpa_attention_forward(module, query[own], key, value, mask, **others)[0])
        spend(2 * parts[-1].numel() * key.shape[2])
    return _joined(parts, dim=1), None


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
