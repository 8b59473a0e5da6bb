"""The weights of a GGUF. The types that are not repacked are widened by the `gguf` package."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from logprobe_workers.checkpoints.formats.ggml_blocks import PACKED_TYPES, Bytes, repack
from logprobe_workers.checkpoints.formats.weight import (
    FormatError,
    Piece,
    Weight,
    assemble,
    row_ranges,
)
from logprobe_workers.checkpoints.gguf.weights import FLOAT_TYPES, GgufWeight

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def weight_of(planned: GgufWeight) -> Weight:
    types = {rows.tensor.type for rows in planned.parts}
    is_quantized = not types <= set(FLOAT_TYPES)
    is_packed = len(types) == 1 and planned.parts[0].tensor.type.name in PACKED_TYPES
    names = " with ".join(sorted(kind.name for kind in types))
    return Weight(
        planned.name,
        planned.model_shape,
        partial(_read, planned, keeps_type=len(types) == 1 and not planned.added),
        stored_bytes=sum(rows.nbytes for rows in planned.parts),
        is_quantized=is_quantized,
        widened_for=names if is_quantized and not is_packed else None,
    )


def _read(planned: GgufWeight, keeps_type: bool) -> Tensor:
    *stack, height, depth = planned.shape
    numbers = torch.arange(math.prod(stack) * height, device="cpu").view(-1, height)

    def pieces() -> Iterator[tuple[Tensor, Piece]]:
        for rows in planned.parts:
            places = numbers[:, rows.place].flatten()
            for chosen in row_ranges(len(places), depth):
                yield places[chosen], _convert(rows.read(chosen), rows.tensor.type, keeps_type)

    whole = assemble(numbers.numel(), pieces())
    # A GGUF has no checksum, but norms lie all over the file, and none is ever 0.
    if planned.name.endswith("norm.weight") and not whole.any():
        raise FormatError(f"{planned.name} is all zeros, as in a download that has not finished")
    if planned.is_transposed:
        return whole.view(planned.shape).mT
    return (whole.sub_(planned.added) if planned.added else whole).view(planned.model_shape)


def _convert(blocks: Bytes, kind: GGMLQuantizationType, keeps_type: bool) -> Piece:
    if keeps_type and kind.name in PACKED_TYPES:
        return repack(blocks, kind)
    if keeps_type and kind.name in _FLOATS:
        return torch.from_numpy(blocks).view(_FLOATS[kind.name])
    return torch.from_numpy(dequantize(blocks, kind))
