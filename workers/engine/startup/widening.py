"""Quantised weights are widened as they are read. transformers' quantised layers would fetch their
kernels from the Hub, and some round a token by what shares its step.

Its widening gets some checkpoints wrong without a word. Those go another way, or are refused.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any

from safetensors import safe_open

from workers.checkpoint import Checkpoint
from workers.quantization import quantization_config

_SCALE_NAMES = ("{weight}_scale", "{weight}_scale_inv", "{module}.scale", "{module}.qscale_weight")


def load_widened(kind: Any, checkpoint: Checkpoint, placing: dict[str, Any], **how: Any) -> Any:
    """As `from_pretrained`, which must be asked for its report."""
    config, settings = copy.deepcopy(checkpoint.config), quantization_config(checkpoint.config)
    is_mixed = len(_schemes(settings)) > 1
    config.quantization_config = settings | {"dequantize": not is_mixed}
    if not is_mixed:
        return kind.from_pretrained(checkpoint.folder, config=config, **placing, **how)
    # transformers would apply one scheme to all dense layers, so the format's own library unpacks.
    packed, report = kind.from_pretrained(checkpoint.folder, config=config, **how)
    packed.hf_quantizer.compressor.decompress_model(packed)
    del packed.config.quantization_config
    model, _ = type(packed).from_pretrained(
        None, config=packed.config, state_dict=packed.state_dict(), **placing, **how
    )
    return model, report


def obstacles(checkpoint: Checkpoint) -> Iterator[str]:
    settings = quantization_config(checkpoint.config)
    for group in (settings.get("transform_config") or {}).get("config_groups", {}).values():
        if any(not own["location"].startswith("weight_") for own in group.get("apply", ())):
            yield "its transform_config rotates activations, which transformers would leave out"
    tensors: dict[str, tuple[str, list[int]]] = {}
    for path in checkpoint.folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            slices = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
            tensors |= {name: (own.get_dtype(), own.get_shape()) for name, own in slices}
    for name, (dtype, shape) in tensors.items():
        if ".experts." in name and name.endswith("weight_global_scale"):
            yield f"transformers would leave out {name}, which NVFP4 experts need"
        if _lacks_its_scale(name, dtype, tensors):
            yield f"its checkpoint lacks the scale of {name}"
        _, scales = tensors.get(f"{name}_scale_inv", ("", []))
        block = settings.get("weight_block_size") or ()
        for size, count, side in zip(shape[-2:], scales[-2:], block, strict=False):
            if count > 1 and size % side and count == -(-size // side):
                yield (
                    f"its FP8 blocks of {side} do not divide {name}, and transformers would "
                    "misplace their scales"
                )


def _schemes(settings: dict[str, Any]) -> set[str]:
    groups = (settings.get("config_groups") or {}).values()
    # A group may be a preset's name with a list of its targets.
    own = ((g.get("weights"), g.get("format")) if isinstance(g, dict) else g for g in groups)
    return {json.dumps(scheme, sort_keys=True) for scheme in own}


def _lacks_its_scale(name: str, dtype: str, tensors: dict[str, Any]) -> bool:
    module, _, last = name.rpartition(".")
    is_narrow = dtype.startswith("F8") or dtype == "I8" or last.endswith("_packed")
    if not is_narrow or "scale" in last or "zero_point" in last:
        return False
    weight = name.removesuffix("_packed")
    return all(own.format(weight=weight, module=module) not in tensors for own in _SCALE_NAMES)
