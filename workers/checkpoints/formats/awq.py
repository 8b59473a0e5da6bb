"""`quant_method: awq`, in the version GEMM: each word holds one input's codes for eight outputs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.checkpoints.formats.groups import Groups, from_words, span_obstacle, unpacked
from logprobe_workers.checkpoints.formats.qweight import group_span, layer_weights, misfit
from logprobe_workers.checkpoints.formats.stored import StoredTensors
from logprobe_workers.checkpoints.formats.weight import Weight, assemble, row_ranges
from logprobe_workers.checkpoints.packing.codes import Encoding

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of the eight outputs among a word's codes
_LOW_CODES = 0x0F0F0F0F


def quantized_weights(
    tensors: StoredTensors, settings: dict[str, Any], model: Any
) -> Iterator[Weight]:
    stated = settings.get("group_size", settings.get("q_group_size"))

    def weight_of(path: str) -> Weight:
        parts = [f"{path}.{part}" for part in ("qweight", "qzeros", "scales")]
        (depth, words), zeros, (groups, width) = (tensors[name].shape for name in parts)
        span = group_span(stated, depth, groups)
        if span is None or depth % 2 or 8 * words != width or zeros != (groups, words):
            raise misfit(tensors, path)
        repack, obstacle = partial(_repack, span), span_obstacle(span, depth)
        return tensors.weight(f"{path}.weight", (width, depth), parts, repack, obstacle)

    return layer_weights(tensors, model, weight_of)


def _repack(span: int, codes: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    (depth, words), width = codes.shape, scales.shape[1]
    pieces = ((chosen, _by_outputs(codes[:, chosen])) for chosen in row_ranges(words, 8 * depth))
    strings = assemble(words, pieces).view(width, -1)
    zeros = unpacked(zeros, 4, width).unflatten(1, (-1, 8))[..., _PLACES].flatten(1)
    return from_words(Encoding(4), strings, depth, Groups(scales.T, span, zeros.T))


def _by_outputs(words: Tensor) -> Tensor:
    """int32 [inputs, words] -> bytes [words, 8 outputs, inputs / 2]"""
    even, odd = words[::2], words[1::2]
    low = even & _LOW_CODES | (odd & _LOW_CODES) << 4  # a word's codes 0, 2, 4 and 6
    high = even >> 4 & _LOW_CODES | odd & ~_LOW_CODES
    strings = torch.stack([low, high], -1).view(torch.uint8).flatten(1).T.contiguous()
    return strings.view(-1, 8, len(even))[:, [place % 2 * 4 + place // 2 for place in _PLACES]]
