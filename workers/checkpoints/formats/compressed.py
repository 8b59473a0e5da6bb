"""`quant_method: compressed-tensors`, unpacked by the format's own library in float32."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import dequantize, fake_quantize
from compressed_tensors.utils.match import match_targets
from pydantic import ValidationError
from torch import Tensor, nn

from logprobe_workers.checkpoints.formats.weight import (
    FormatError,
    QuantizedWeight,
    Tensors,
    is_code,
    unpack_fp4,
)

_PARTS = ["weight", "weight_packed", "weight_shape"]
_PARTS += ["weight_scale", "weight_zero_point", "weight_global_scale"]


def quantized_weights(
    tensors: Tensors, settings: dict[str, Any], model: Any
) -> Iterator[QuantizedWeight]:
    """The quantised weights. `model` has each module's class, which a scheme may target."""
    config = _read_config(settings)
    schemes = {
        target: scheme
        for scheme in config.config_groups.values()
        for target in scheme.targets
        if scheme.weights is not None
    }
    # A checkpoint's experts are linear layers, which the model holds in one stack.
    modules, linear = dict(model.named_modules()), nn.Linear(1, 1, device="meta")
    for name in tensors:
        module, _, last = name.rpartition(".")
        if last != "weight_scale":
            continue
        # One scheme needs no match, which fails where transformers has renamed its targets.
        targets = list(schemes)
        if len(config.config_groups) > 1:
            targets = match_targets(module, modules.get(module, linear), targets)
        if not targets:
            raise FormatError(f"none of its config_groups says how {module} is quantised")
        yield _weight(module, tensors, schemes[targets[0]], config)


def _read_config(settings: dict[str, Any]) -> Any:
    for group in (settings.get("transform_config") or {}).get("config_groups", {}).values():
        if any(not step["location"].startswith("weight_") for step in group.get("apply", ())):
            raise FormatError("its transform_config rotates activations, which is not supported")
    known = {name: settings.get(name) for name in ("format", "quantization_status")}
    known = {name: value for name, value in known.items() if value is not None}
    try:
        return QuantizationConfig(config_groups=settings.get("config_groups") or {}, **known)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
        raise FormatError(f"compressed-tensors rejects its config_groups: {reason}") from error


def _weight(module: str, tensors: Tensors, scheme: Any, config: Any) -> QuantizedWeight:
    parts = {part: tensors[name] for part in _PARTS if (name := f"{module}.{part}") in tensors}
    stored = [parts[part] for part in ("weight", "weight_packed") if part in parts]
    layout = scheme.format or config.format
    layout = CompressionFormat("dense" if layout == "fakequant" else layout).value
    if layout == "mixed-precision" or (layout == "dense" and any(map(is_code, stored))):
        raise FormatError(f"its config_groups do not name the format of {module}")
    compressor = BaseCompressor.get_value_from_registry(layout)
    # The library would do without a zero point or a global scale, and give other numbers.
    for part in compressor.compression_param_names(scheme):
        if part.startswith("weight") and part not in parts:
            raise FormatError(f"its checkpoint lacks {module}.{part}")
    if layout == "nvfp4-pack-quantized":
        unpack = _unpack_nvfp4
    elif layout == "dense" and config.quantization_status < QuantizationStatus.COMPRESSED:
        unpack = _round
    else:
        unpack = partial(_decompress, compressor)

    def dequantized(*values: Tensor) -> Tensor:
        # The library computes in the precision of the scales.
        widened = (x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for x in values)
        return unpack(dict(zip(parts, widened, strict=True)), scheme)

    names = tuple(f"{module}.{part}" for part in parts)
    return QuantizedWeight(f"{module}.weight", _shape(module, parts, scheme), names, dequantized)


def _shape(module: str, parts: Tensors, scheme: Any) -> tuple[int, ...]:
    if "weight_packed" not in parts:
        return tuple(parts["weight"].shape)
    packed, bits = parts["weight_packed"], scheme.weights.num_bits
    word_bits = 8 * packed.element_size()
    if "weight_shape" not in parts:
        return (*packed.shape[:-1], packed.shape[-1] * word_bits // bits)
    shape = tuple(parts["weight_shape"].tolist())
    # The library would read as many codes as it needs, and leave the rest.
    if packed.shape[-1] != -(-shape[-1] * bits // word_bits):
        raise FormatError(f"{module}.weight_packed does not hold the {bits} bits of its scheme")
    return shape


def _decompress(compressor: Any, parts: Tensors, scheme: Any) -> Tensor:
    weight: Tensor = compressor.decompress(parts, scheme)["weight"]
    return weight


def _unpack_nvfp4(parts: Tensors, scheme: Any) -> Tensor:
    """Dequantises NVFP4 to float32. The library's compressor would round it to bfloat16."""
    weight: Tensor = dequantize(
        unpack_fp4(parts["weight_packed"]),
        parts["weight_scale"].float(),
        args=scheme.weights,
        global_scale=parts["weight_global_scale"],
    )
    return weight


def _round(parts: Tensors, scheme: Any) -> Tensor:
    """Rounds the weight, since a checkpoint that was saved uncompressed has not done so."""
    weight: Tensor = fake_quantize(
        parts["weight"],
        parts["weight_scale"].float(),
        parts.get("weight_zero_point"),
        scheme.weights,
        parts.get("weight_global_scale"),
    )
    return weight
