"""GGML's types, as a GGUF holds them. The `gguf` package dequantises their blocks."""

import math
from functools import partial

import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from logprobe_workers.checkpoints.formats.weight import QuantizedWeight
from logprobe_workers.checkpoints.gguf.weights import GgufWeight

# The types whose every value fits 16 bits.
_NARROW = {
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
    GGMLQuantizationType.MXFP4: torch.bfloat16,
}
_WEIGHTS_AT_ONCE = 1 << 22  # the package's temporaries take several times their room


def quantized_weight(weight: GgufWeight) -> QuantizedWeight:
    return QuantizedWeight(weight.name, weight.model_shape, (), partial(_dequantize, weight))


def least_bytes(weights: list[GgufWeight], precision: torch.dtype) -> int:
    """The memory that the weights take once they are widened. F32 may hold 16-bit values."""

    def itemsize(weight: GgufWeight) -> int:
        types = {rows.tensor.type for rows in weight.parts}
        return 2 if types <= {*_NARROW, GGMLQuantizationType.F32} else precision.itemsize

    return sum(math.prod(weight.shape) * itemsize(weight) for weight in weights)


def _dequantize(weight: GgufWeight) -> Tensor:
    dtypes = {_NARROW.get(rows.tensor.type, torch.float32) for rows in weight.parts}
    dtype = dtypes.pop() if len(dtypes) == 1 and not weight.added else torch.float32
    result = torch.empty(weight.model_shape, dtype=dtype)
    # [matrices, rows, columns], a view of the result
    matrices = (result.mT if weight.is_transposed else result).view(-1, *weight.shape[-2:])
    step = max(1, _WEIGHTS_AT_ONCE // weight.shape[-1])
    for rows in weight.parts:
        blocks = rows.read()
        stack = blocks.reshape(len(matrices), *blocks.shape[-2:])
        for target, source in zip(matrices[:, rows.place], stack, strict=True):
            for start in range(0, len(source), step):
                values = dequantize(source[start : start + step].copy(), rows.tensor.type)
                target[start : start + step] = torch.from_numpy(values)
    return result.sub_(weight.added) if weight.added else result
