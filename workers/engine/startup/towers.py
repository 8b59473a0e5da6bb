"""Separates a checkpoint's vision tower from its language model, whose runner knows no tower."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from logprobe_workers.checkpoints.checkpoint import Checkpoint
from logprobe_workers.checkpoints.formats.stored import StoredTensors
from logprobe_workers.checkpoints.quantization import without_quantization
from logprobe_workers.checkpoints.reading import LazyWeight, Reading, stored_weights
from logprobe_workers.engine.runners.output_head import backbone_of
from logprobe_workers.engine.runners.stored_weights import compute_in_float32
from logprobe_workers.engine.startup.hardware import Hardware
from logprobe_workers.engine.startup.weights import in_stored_types
from logprobe_workers.engine.vision.families import FAMILIES, Family
from logprobe_workers.engine.vision.tower import Tower
from logprobe_workers.messages.images import NO_VISION_TOWER, CannotSeeError


def family_of(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    if checkpoint.gguf is not None or getattr(config, "vision_config", None) is None:
        raise CannotSeeError(NO_VISION_TOWER)
    if config.model_type not in FAMILIES:
        raise CannotSeeError(f"the vision tower of {config.model_type} models is not supported")
    return FAMILIES[config.model_type]


def take_tower(
    model: Any, checkpoint: Checkpoint, family: Family, hardware: Hardware
) -> tuple[Tower, Any]:
    """Returns the tower, and transformers' multimodal base model with it and with `model`'s layers.
    The tower's places in `model` are left empty."""
    backbone = backbone_of(model)
    if hasattr(backbone, "get_image_features"):
        whole = _with_modules(backbone, backbone._modules)
        for name in family.parts:
            empty = backbone._modules[name] = _with_modules(whole._modules[name], {})
            empty._parameters = {}
        # A runner sets its attention in all configs of the model.
        model.config.vision_config = copy.deepcopy(model.config.vision_config)
        backbone._modules[family.parts[0]].config = model.config.vision_config
    else:
        whole = _beside(backbone, checkpoint, family, hardware)
    parts = _with_modules(whole, {name: whole._modules[name] for name in family.parts})
    if any(hasattr(parameter, "placements") for parameter in parts.parameters()):
        raise CannotSeeError("its vision tower is split between the tensor-parallel ranks")
    # Eager attention's memory grows with the square of an image's patches.
    getattr(parts, family.parts[0]).set_attn_implementation("sdpa")
    compute_in_float32(parts)
    return Tower(parts, family), whole


def _with_modules(model: Any, modules: dict[str, nn.Module]) -> Any:
    """A shallow copy with its own table of submodules."""
    other = copy.copy(model)
    other._modules = dict(modules)
    return other


def _beside(decoder: Any, checkpoint: Checkpoint, family: Family, hardware: Hardware) -> Any:
    """Reads the tower of a model that was loaded by its class for text, as Qwen3.5 is."""
    config, [name] = without_quantization(checkpoint.config), family.parts
    with torch.device("meta"):
        whole = AutoModel.from_config(config, dtype=torch.float32, attn_implementation="eager")
    if checkpoint.quantization is None:
        tensors = StoredTensors(checkpoint.path)
        weights = list(map(tensors.plain_weight, tensors))
    else:
        weights = stored_weights(checkpoint, whole)
    reading = Reading(hardware.backend.precision)
    within = ((weight.name.partition(f"{name}.")[2], weight) for weight in weights)
    state = {key: LazyWeight(weight, reading) for key, weight in within if key}
    if not state:
        raise CannotSeeError("its checkpoint has no weights for the vision tower")
    with in_stored_types():
        tower, report = type(getattr(whole, name)).from_pretrained(
            None,
            config=config.vision_config,
            state_dict=state,
            dtype=torch.float32,
            use_kernels=False,
            output_loading_info=True,
            device_map=hardware.backend.device if hardware.is_gpu else None,
        )
    if missing := sorted(report["missing_keys"]):  # transformers fills these with random numbers
        raise CannotSeeError(f"its checkpoint lacks {name}.{missing[0]}")
    if unused := sorted(report["unexpected_keys"]):
        raise CannotSeeError(f"its vision tower would not use the checkpoint's {name}.{unused[0]}")
    return _with_modules(whole.eval(), {name: tower, "language_model": decoder})
