"""`quant_method: gptq`: each output's codes are a string of bits, and `g_idx` groups the inputs.

A layer's shapes tell its bits and its groups, so the config's overrides for layers are not read.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.checkpoints.formats.groups import Groups, from_words, span_obstacle, unpacked
from logprobe_workers.checkpoints.formats.qweight import group_span, layer_weights, misfit
from logprobe_workers.checkpoints.formats.stored import StoredTensors
from logprobe_workers.checkpoints.formats.weight import FormatError, Weight
from logprobe_workers.checkpoints.packing.codes import Encoding
from logprobe_workers.checkpoints.quantization import format_version

_BITS = (8, 4, 3, 2)  # the widest first, since it leaves the least of a last word unused
# For the first version, GPTQModel takes these numbers from whole words of zero points, in turn. So
# a 0 borrows from its neighbour. Those for three bits, used before its release 7, are not even 1s.
_TAKEN_FROM_WORDS = {2: [0x55555555], 4: [0x11111111], 8: [0x01010101]}
_TAKEN_FROM_WORDS |= {3: [0x24924924, 0x92492492, 0x49249249]}
_GPTQMODEL = re.compile(r"gptqmodel:(?P<release>\d+)")


def quantized_weights(
    tensors: StoredTensors, settings: dict[str, Any], model: Any
) -> Iterator[Weight]:
    def weight_of(path: str) -> Weight:
        parts = [f"{path}.{part}" for part in ("qweight", "qzeros", "scales")]
        (words, width), zeros, scales = (tensors[name].shape for name in parts)
        bits = next((bits for bits in _BITS if zeros[1] == -(-width * bits // 32)), None)
        if bits is None or scales != (zeros[0], width):
            raise misfit(tensors, path)
        depth, is_grouped = 32 * words // bits, False
        if (name := f"{path}.g_idx") in tensors:
            parts.append(name)
            # Some tools save only zeros where each group's inputs are neighbours.
            depth, is_grouped = tensors[name].numel(), bool(tensors.read(name).any())
        if not is_grouped and settings.get("desc_act") and scales[0] > 1:
            raise FormatError(f"its checkpoint lacks {name}")
        span = group_span(settings.get("group_size"), depth, scales[0])
        if words != -(-depth * bits // 32) or (span is None and not is_grouped):
            raise misfit(tensors, path)
        repack = _Layer(bits, depth, span or depth, is_grouped, settings).repack
        obstacle = span_obstacle(span, depth) if span else None
        return tensors.weight(f"{path}.weight", (width, depth), parts, repack, obstacle)

    return layer_weights(tensors, model, weight_of)


@dataclass(frozen=True)
class _Layer:
    bits: int
    depth: int
    span: int
    is_grouped: bool  # by its g_idx
    settings: dict[str, Any]

    def repack(
        self, codes: Tensor, zeros: Tensor, scales: Tensor, numbers: Tensor | None = None
    ) -> Tensor:
        zeros = _zero_points(zeros, self.bits, codes.shape[1], self.settings)
        numbers = numbers if self.is_grouped else None
        span = self.span if numbers is None else max(1, int((numbers == 0).sum()))
        encoding, groups = Encoding(self.bits), Groups(scales.T, span, zeros.T, numbers)
        if (zeros == (middle := 1 << self.bits - 1)).all():  # as with `sym`
            encoding, groups = Encoding(self.bits, zero=middle), replace(groups, zeros=None)
        return from_words(encoding, codes.T, self.depth, groups)


def _zero_points(words: Tensor, bits: int, width: int, settings: dict[str, Any]) -> Tensor:
    """uint8 [groups, width]. The first version stores each less 1, and so 0 as the largest code."""
    stored = unpacked(words, bits, width)
    if format_version(settings) != "gptq":
        return stored
    by_codes = stored + 1 & 2**bits - 1
    taken = torch.tensor(_TAKEN_FROM_WORDS[bits], device="cpu").repeat(words.shape[1])
    by_words = unpacked((words + taken[: words.shape[1]]).int(), bits, width)
    if settings.get("sym", True):  # all are then the middle code, however a tool has stored that
        for zeros in (by_codes, by_words, stored):
            if (zeros == 1 << bits - 1).all():
                return zeros
    tool = _GPTQMODEL.search(str(settings.get("meta")))
    return by_words if tool and (bits != 3 or int(tool["release"]) < 7) else by_codes
