"""`quant_method: mxfp4`, as gpt-oss's experts are: groups of 32 FP4 codes and a power of two."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from logprobe_workers.checkpoints.formats.groups import FP4, Groups, from_words
from logprobe_workers.checkpoints.formats.stored import StoredTensors
from logprobe_workers.checkpoints.formats.weight import FormatError, Weight

_SPAN = 32


def quantized_weights(
    tensors: StoredTensors, settings: dict[str, Any], model: Any
) -> Iterator[Weight]:
    for name, blocks in tensors.items():
        weight = name.removesuffix("_blocks")
        if weight == name or (scales := tensors.get(f"{weight}_scales")) is None:
            continue
        if scales.ndim != 3 or blocks.shape != (*scales.shape, _SPAN // 2):
            raise FormatError(f"{weight}_scales does not have one scale for each block of {name}")
        shape = *scales.shape[:2], _SPAN * scales.shape[2]  # [experts, outputs, inputs]
        yield tensors.weight(weight, shape, (name, f"{weight}_scales"), _repack).transposed()


def _repack(blocks: Tensor, scales: Tensor) -> Tensor:
    groups = Groups(scales.flatten(0, 1), _SPAN)
    return from_words(FP4, blocks.flatten(2).flatten(0, 1), _SPAN * scales.shape[2], groups)
