"""`quant_method: compressed-tensors`. Its library reads the config, and widens in float32 what is
not repacked."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationStatus,
    QuantizationStrategy,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.utils.match import match_targets
from pydantic import ValidationError
from torch import Tensor, nn

from logprobe_workers.checkpoints.formats.groups import (
    FP4,
    Groups,
    by_rows,
    from_floats,
    from_words,
    span_obstacle,
    unpacked,
)
from logprobe_workers.checkpoints.formats.stored import StoredTensors
from logprobe_workers.checkpoints.formats.weight import FormatError, Weight, is_code
from logprobe_workers.checkpoints.packing.codes import Encoding

Parts = dict[str, Tensor]  # of one weight, by the last word of their names

_PARTS = ["weight", "weight_packed", "weight_shape", "weight_g_idx"]
_PARTS += ["weight_scale", "weight_zero_point", "weight_global_scale"]
_REPACKED = ("pack", "naive", "int", "float", "nvfp4-pack", "mxfp4-pack", "mxfp8")
_BY_ACTIVATIONS = ("group", "dynamic", True)  # the values of `actorder` that need a g_idx


def quantized_weights(
    tensors: StoredTensors, settings: dict[str, Any], model: Any
) -> Iterator[Weight]:
    """The quantised weights. `model` has each module's class, which a scheme may target."""
    config = _read_config(settings)
    ordered = [
        config.config_groups[name]
        for name, group in (settings.get("config_groups") or {}).items()
        if isinstance(group, dict) and _actorder(group) in _BY_ACTIVATIONS
    ]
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
        scheme = schemes[targets[0]]
        if any(scheme is other for other in ordered) and f"{module}.weight_g_idx" not in tensors:
            raise FormatError(f"its checkpoint lacks {module}.weight_g_idx")
        yield _weight(module, tensors, scheme, config)


def _actorder(group: dict[str, Any]) -> Any:
    return (group.get("weights") or {}).get("actorder")


def _read_config(settings: dict[str, Any]) -> Any:
    for group in (settings.get("transform_config") or {}).get("config_groups", {}).values():
        if any(not step["location"].startswith("weight_") for step in group.get("apply", ())):
            raise FormatError("its transform_config rotates activations, which is not supported")
    known = {name: settings.get(name) for name in ("format", "quantization_status")}
    known = {name: value for name, value in known.items() if value is not None}
    groups = copy.deepcopy(settings.get("config_groups") or {})
    for group in groups.values():
        if isinstance(group, dict) and _actorder(group):  # the library no longer reads a g_idx
            del group["weights"]["actorder"]
    try:
        return QuantizationConfig(config_groups=groups, **known)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
        raise FormatError(f"compressed-tensors rejects its config_groups: {reason}") from error


def _weight(module: str, tensors: StoredTensors, scheme: Any, config: Any) -> Weight:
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
    zeros = f"{module}.weight_zero_point"
    if scheme.weights.symmetric and zeros in tensors and tensors.read(zeros).float().any():
        raise FormatError(f"{zeros} is not 0, although its scheme is symmetric")
    shape, obstacle = (
        _shape(module, tensors, parts, scheme),
        _obstacle(layout, parts, scheme.weights),
    )
    if obstacle is None:
        block = _block(module, parts, shape, scheme.weights)
        convert = partial(_repack, shape, block, scheme.weights)
        obstacle = span_obstacle(block[1], shape[-1])
    elif "weight_g_idx" in parts:
        raise FormatError(f"{module}.weight_g_idx is not supported with {obstacle}")
    elif layout == "dense" and config.quantization_status < QuantizationStatus.COMPRESSED:
        convert = partial(_round, scheme)
    else:
        convert = partial(_decompress, compressor, scheme)

    def from_values(*values: Tensor) -> Tensor:
        return convert(dict(zip(parts, values, strict=True)))

    names = [f"{module}.{part}" for part in parts]
    return tensors.weight(f"{module}.weight", shape, names, from_values, obstacle)


def _obstacle(layout: str, parts: Parts, arguments: Any) -> str | None:
    """What leaves a weight to the library."""
    if layout.removesuffix("-quantized") not in _REPACKED:
        return f"the format {layout}"
    if "weight" in parts and parts["weight"].dtype not in (torch.int8, torch.float8_e4m3fn):
        return str(parts["weight"].dtype).removeprefix("torch.")
    if arguments.type == "float" and not arguments.symmetric:
        return "floats with zero points"
    return "sub-blocks" if getattr(arguments, "sub_block_structure", None) else None


def _block(module: str, parts: Parts, shape: tuple[int, ...], arguments: Any) -> tuple[int, int]:
    """The rows and the columns that share a scale."""
    *stack, rows, depth = shape
    sides = {"tensor": (rows, depth), "channel": (1, depth), "block": arguments.block_structure}
    height, span = sides.get(
        QuantizationStrategy(arguments.strategy).value, (1, arguments.group_size or depth)
    )
    grid, scales = (-(-rows // height), -(-depth // span)), parts["weight_scale"]
    fits = scales.shape == (*stack, *grid) or (
        grid[1] == 1 and scales.numel() == math.prod(stack) * grid[0]
    )
    if not (fits or (grid == (1, 1) and scales.numel() == 1)):
        raise FormatError(
            f"{module}.weight_scale has the shape {list(scales.shape)}, which does not fit a "
            f"weight of {list(shape)}"
        )
    return height, span


def _repack(shape: tuple[int, ...], block: tuple[int, int], arguments: Any, parts: Parts) -> Tensor:
    *stack, rows, depth = shape
    grid = -(-rows // block[0]), -(-depth // block[1])

    def for_rows(values: Tensor) -> Tensor:
        leading = stack if values.numel() > math.prod(grid) else ()
        return by_rows(values.reshape(*leading, *grid), shape, block[0])

    numbers, divisor = parts.get("weight_g_idx"), parts.get("weight_global_scale")
    if numbers is not None and (numbers == -1).all():  # it was never filled
        numbers = None
    if divisor is not None:
        divisor = by_rows(
            divisor.reshape(*(stack if divisor.numel() > 1 else ()), 1, 1), shape, rows
        )
    groups = Groups(for_rows(parts["weight_scale"]), block[1], None, numbers, divisor)
    codes = parts["weight_packed" if "weight_packed" in parts else "weight"].flatten(0, -2)
    if arguments.type == "float":
        return (
            from_floats(codes, groups)
            if "weight" in parts
            else from_words(FP4, codes, depth, groups)
        )
    bits = arguments.num_bits
    if "weight" in parts:  # each is an int8 of its own
        bits, codes = 8, codes.view(torch.uint8).bitwise_xor_(128)
    middle = 1 << bits - 1  # is added to the codes, and to packed zero points
    if arguments.symmetric:
        return from_words(Encoding(bits, zero=middle), codes, depth, groups)
    zeros = parts["weight_zero_point"]
    if zeros.dtype == torch.int32 and "weight_packed" in parts and block[0] == 1:
        strings = zeros.mT  # they are packed along the rows
        zeros = unpacked(strings.flatten(0, -2), bits, rows).unflatten(0, strings.shape[:-1]).mT
    else:
        zeros = zeros.float() + middle
    return from_words(Encoding(bits), codes, depth, replace(groups, zeros=for_rows(zeros)))


def _shape(module: str, tensors: StoredTensors, parts: Parts, scheme: Any) -> tuple[int, ...]:
    if "weight_packed" not in parts:
        return tuple(parts["weight"].shape)
    packed, bits = parts["weight_packed"], scheme.weights.num_bits
    word_bits = 8 * packed.element_size()
    if "weight_shape" not in parts:
        return (*packed.shape[:-1], packed.shape[-1] * word_bits // bits)
    shape = tuple(tensors.read(f"{module}.weight_shape").tolist())
    # The library would read as many codes as it needs, and leave the rest.
    if packed.shape != (*shape[:-1], -(-shape[-1] * bits // word_bits)):
        raise FormatError(f"{module}.weight_packed does not hold the {bits} bits of its scheme")
    return shape


def _decompress(compressor: Any, scheme: Any, parts: Parts) -> Tensor:
    weight: Tensor = compressor.decompress(_in_float32(parts), scheme)["weight"]
    return weight.contiguous()


def _round(scheme: Any, parts: Parts) -> Tensor:
    """Rounds the weight, since a checkpoint that was saved uncompressed has not done so."""
    weight: Tensor = fake_quantize(
        parts["weight"].float(),
        parts["weight_scale"].float(),
        parts.get("weight_zero_point"),
        scheme.weights,
        _in_float32(parts).get("weight_global_scale"),
    )
    return weight.contiguous()


def _in_float32(parts: Parts) -> Parts:
    """The library computes in the precision of the scales."""
    halves = torch.float16, torch.bfloat16
    return {name: x.float() if x.dtype in halves else x for name, x in parts.items()}
