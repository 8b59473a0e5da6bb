"""`quant_method: mxfp4`, as gpt-oss's experts are: groups of 32 FP4 codes and a power of two."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.checkpoints.formats.weight import (
    FormatError,
    QuantizedWeight,
    Tensors,
    decode_scales,
    unpack_fp4,
)


def quantized_weights(
    tensors: Tensors, settings: dict[str, Any], model: Any
) -> Iterator[QuantizedWeight]:
    for name, blocks in tensors.items():
        weight = name.removesuffix("_blocks")
        if weight == name or (scales := tensors.get(f"{weight}_scales")) is None:
            continue
        if blocks.ndim != 4 or scales.shape != blocks.shape[:-1]:
            raise FormatError(f"{weight}_scales does not have one scale for each block of {name}")
        yield QuantizedWeight(weight, _shape(blocks), (name, f"{weight}_scales"), _dequantize)


def _shape(blocks: Tensor) -> tuple[int, int, int]:
    experts, outputs, groups, group_bytes = blocks.shape
    return experts, 2 * groups * group_bytes, outputs


def _dequantize(blocks: Tensor, scales: Tensor) -> Tensor:
    # bfloat16 holds every such product exactly, and a layer's experts take gigabytes.
    weights = blocks.new_empty(_shape(blocks), dtype=torch.bfloat16)
    for weight, codes, exponents in zip(weights, blocks, scales, strict=True):
        weight.copy_((unpack_fp4(codes) * decode_scales(exponents)[..., None]).flatten(1).T)
    return weights
