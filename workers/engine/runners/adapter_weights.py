"""Reads a PEFT file into the two factors of each layer that it changes, or says why it cannot."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from logprobe_workers.engine.kernels.interface import Factors
from logprobe_workers.messages.adapters import Adapter, adapter_error
from logprobe_workers.messages.layer_selection import LayerSelection

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_OF_A_LAYER = re.compile(r"base_model\.model\.(.+?)\.(lora_|base_layer\.)")
# Parts that are not even loaded, where transformers has a class for the language model alone.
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


def linear_layers(model: nn.Module) -> list[Target]:
    return [
        Target(path, layer.nx, layer.nf)
        if isinstance(layer, Conv1D)
        else Target(path, layer.in_features, layer.out_features)
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
    ]


def parts_for_media(model: Any, used: Iterable[nn.Module]) -> list[str]:
    """The paths of what lies beside the language model and holds no layer that text was seen to
    use, such as a vision tower and its connector."""
    if model.config.get_text_config() is model.config:
        return []
    decoder = model.get_decoder()
    for_text = {*used, decoder, model.get_input_embeddings(), model.get_output_embeddings()}
    return [
        f"{path}.{name}".lstrip(".")
        for path, parent in model.named_modules()
        if parent is not decoder and decoder in parent.modules()
        for name, part in parent.named_children()
        if for_text.isdisjoint(part.modules())
    ]


def read_factors(
    adapter: Adapter, targets: list[Target], for_media: list[str]
) -> dict[Target, Factors]:
    """Each layer's LoRA factors, but for the parts `for_media` and what the config omits."""
    selection, tensors = _read(adapter)
    left_out = tuple(f"base_model.model.{path}." for path in for_media)
    by_path = {_text_path(target.path): target for target in targets}
    found: dict[Target, dict[str, Tensor]] = {}
    for name in sorted(tensors):
        tensor = tensors.pop(name)  # so that the file and the factors are never both whole
        if name.startswith(left_out) or _NOT_FOR_TEXT.search(name) or _is_unused(name, selection):
            continue
        match = _FACTOR.fullmatch(name)
        target = by_path.get(_text_path(match[1])) if match else None
        if match is None or target is None or match[2] in found.get(target, ()):
            raise adapter_error(
                f"{name[:200]} is no factor of a linear layer that can be adapted in this model"
            )
        is_up = match[2] == "B"
        shape = [target.outputs, adapter.rank] if is_up else [adapter.rank, target.inputs]
        if list(tensor.shape) != shape:
            raise adapter_error(
                f"{name} has the shape {list(tensor.shape)}, and should have {shape}"
            )
        factor = tensor.float() * (adapter.scale if is_up else 1)
        if not (tensor.is_floating_point() and factor.isfinite().all()):
            raise adapter_error(f"{name} holds values that are no finite numbers")
        found.setdefault(target, {})[match[2]] = factor
    for target, pair in found.items():
        if len(pair) < 2:
            raise adapter_error(f"{target.path} has only lora_{min(pair)}")
    if not found:
        raise adapter_error("it changes no layer of the language model")
    return {target: Factors(pair["A"], pair["B"]) for target, pair in found.items()}


def _read(adapter: Adapter) -> tuple[LayerSelection, dict[str, Tensor]]:
    selection, weights = adapter.read()
    try:
        return selection, safetensors.torch.load(weights)
    except Exception as error:
        raise adapter_error(f"adapter_model.safetensors is unreadable ({error})") from error


def _is_unused(name: str, selection: LayerSelection) -> bool:
    layer = _OF_A_LAYER.match(name)
    try:
        return layer is not None and not selection.selects(layer[1])
    except ValueError as error:
        raise adapter_error(str(error)[:300]) from error


def _text_path(path: str) -> str:
    """The path within the language model, which a multimodal model nests one level deeper."""
    return path.replace("language_model.", "").replace("text_model.", "")
