"""Reads a PEFT file into the two factors of each layer that it changes, or says why it cannot."""

import re
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workers.messages.adapters import Adapter, unusable

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_NOT_FOR_TEXT = re.compile(r"\.(visual|vision_\w+|audio_\w+|multi_modal_projector)\.")


@dataclass(frozen=True)
class Target:
    """A linear layer that an adapter may change."""

    path: str
    inputs: int
    outputs: int
    # Whether a tensor-parallel rank sees only its part of them:
    splits_inputs: bool = False
    splits_outputs: bool = False


@dataclass(frozen=True)
class Factors:
    """The layer's output grows by `inputs @ down.T @ up.T`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], scaled


def linear_layers(model: nn.Module) -> list[Target]:
    return [
        Target(path, layer.nx, layer.nf)
        if isinstance(layer, Conv1D)
        else Target(path, layer.in_features, layer.out_features)
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
    ]


def read_factors(
    adapter: Adapter, targets: list[Target], dtype: torch.dtype
) -> dict[Target, Factors]:
    weights = adapter.read_weights()
    try:
        tensors = safetensors.torch.load(weights)
    except Exception as error:
        raise unusable(f"adapter_model.safetensors is unreadable ({error})") from error
    by_path = {_text_path(target.path): target for target in targets}
    found: dict[Target, dict[str, Tensor]] = {}
    for name, tensor in sorted(tensors.items()):
        if _NOT_FOR_TEXT.search(name):
            continue
        match = _FACTOR.fullmatch(name)
        target = by_path.get(_text_path(match[1])) if match else None
        if match is None or target is None or match[2] in found.get(target, ()):
            raise unusable(
                f"{name[:200]} is no factor of a linear layer that can be adapted in this model"
            )
        is_up = match[2] == "B"
        shape = [target.outputs, adapter.rank] if is_up else [adapter.rank, target.inputs]
        if list(tensor.shape) != shape:
            raise unusable(f"{name} has the shape {list(tensor.shape)}, and should have {shape}")
        factor = (tensor.float() * (adapter.scale if is_up else 1)).to(dtype)
        if not (tensor.is_floating_point() and factor.isfinite().all()):
            raise unusable(f"{name} holds values that are no finite numbers of type {dtype}")
        found.setdefault(target, {})[match[2]] = factor
    for target, pair in found.items():
        if len(pair) < 2:
            raise unusable(f"{target.path} has only lora_{min(pair)}")
    if not found:
        raise unusable("it changes no layer of the language model")
    return {target: Factors(pair["A"], pair["B"]) for target, pair in found.items()}


def _text_path(path: str) -> str:
    """An adapter may have been trained on the language model alone, or inside one that sees."""
    return path.replace("language_model.", "")
