"""`quant_method: gptq`: each output's codes are a string of bits, and `g_idx` groups the inputs.

A layer's shapes tell its bits and its groups, so the config's overrides for layers are not read.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from logprobe_workers.checkpoints.formats.groups import Groups, from_words, span_obstacle, unpacked
from logprobe_workers.checkpoints.formats.qweight import group_span, layer_weights, misfit
from logprobe_workers.checkpoints.formats.stored import StoredTensors
from logprobe_workers.checkpoints.formats.weight import FormatError, Weight
from logprobe_workers.checkpoints.packing.codes import Encoding
from logprobe_workers.checkpoints.quantization import format_version

_BITS = (8, 4, 3, 2)  # the widest first, since it leaves the least of a last word unused


def quantized_weights(
    tensors: StoredTensors, settings: dict[str, Any], model: Any
) -> Iterator[Weight]:
    is_first_version = format_version(settings) == "gptq"

    def weight_of(path: str) -> Weight:
        parts = [f"{path}.{part}" for part in ("qweight", "qzeros", "scales")]
        (words, width), zeros, scales = (tensors[name].shape for name in parts)
        bits = next((bits for bits in _BITS if zeros[1] == -(-width * bits // 32)), None)
        if bits is None or scales != (zeros[0], width):
            raise misfit(tensors, path)
        depth = 32 * words // bits
        if (numbers := tensors.get(f"{path}.g_idx")) is not None:
            parts.append(f"{path}.g_idx")
            depth = numbers.numel()
        elif settings.get("desc_act") and scales[0] > 1:
            raise FormatError(f"its checkpoint lacks {path}.g_idx")
        span = group_span(settings.get("group_size"), depth, scales[0])
        if words != -(-depth * bits // 32) or (span is None and numbers is None):
            raise misfit(tensors, path)
        repack = _Layer(bits, depth, span or depth, is_first_version).repack
        obstacle = span_obstacle(span, depth) if span else None
        return tensors.weight(f"{path}.weight", (width, depth), parts, repack, obstacle)

    return layer_weights(tensors, model, weight_of)


@dataclass(frozen=True)
class _Layer:
    bits: int
    depth: int
    span: int
    is_first_version: bool

    def repack(
        self, codes: Tensor, zeros: Tensor, scales: Tensor, numbers: Tensor | None = None
    ) -> Tensor:
        zeros = unpacked(zeros, self.bits, codes.shape[1])
        if self.is_first_version:  # it stores each less 1, and so 0 as the largest code
            zeros = zeros + 1 & 2**self.bits - 1
        span = self.span if numbers is None else max(1, int((numbers == 0).sum()))
        encoding, groups = Encoding(self.bits), Groups(scales.T, span, zeros.T, numbers)
        if (zeros == (middle := 1 << self.bits - 1)).all():  # as with `sym`
            encoding, groups = Encoding(self.bits, zero=middle), replace(groups, zeros=None)
        return from_words(encoding, codes.T, self.depth, groups)
