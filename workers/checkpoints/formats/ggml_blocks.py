"""Takes GGML's blocks apart into codes and factors. `ggml-common.h` defines their fields."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from logprobe_workers.checkpoints.formats.weight import as_factor_type
from logprobe_workers.checkpoints.packing.codes import Encoding, pack_codes
from logprobe_workers.checkpoints.packing.weights import Factor, PackedWeights

Bytes = NDArray[np.uint8]  # [blocks, bytes]
# The encoding, a byte for each code, the scales and the offsets. Each array is [blocks, numbers].
_Parts = tuple[Encoding, Any, list[Any], list[Any]]


def repack(rows: Bytes, kind: GGMLQuantizationType) -> PackedWeights:
    """Raw blocks [rows, bytes of a row], of one of `PACKED_TYPES`."""
    block, size = GGML_QUANT_SIZES[kind]
    encoding, codes, scales, offsets = PACKED_TYPES[kind.name](rows.reshape(-1, size))

    def by_rows(values: Any) -> Tensor:
        return torch.as_tensor(values).reshape(len(rows), -1)

    def factors(arrays: list[Any]) -> tuple[Factor, ...]:
        return tuple(Factor(by_rows(values), block // values.shape[1]) for values in arrays)

    words, depth = pack_codes(by_rows(codes), encoding.bits), codes.size // len(rows)
    return PackedWeights(encoding, depth, words, factors(scales), factors(offsets))


def _split(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Copies of the blocks' fields, which have those sizes in bytes."""
    fields = blocks.view([(str(place), f"V{size}") for place, size in enumerate(sizes)])
    return [fields[str(place)].copy().view(np.uint8) for place in range(len(sizes))]


def _spread(data: Bytes, bits: int, run: int) -> Bytes:
    """A byte for each number of that many bits. Each run of bytes holds its first numbers in its
    lowest bits, as many again in the next bits, and so on."""
    planes = [(data >> shift & 2**bits - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(planes, -1).view(np.uint8).reshape(len(data), -1)


def _half(data: Bytes) -> NDArray[np.float16]:
    return data.view(np.float16)


def _five_bits(high: Bytes, low: Bytes) -> NDArray[Any]:
    return _spread(low, 4, 16) | np.unpackbits(high, bitorder="little").reshape(len(low), -1) << 4


def _signed(low: Bytes, high: Bytes) -> NDArray[np.int8]:
    """Scales of 6 bits, which are stored with 32 added."""
    return (low | high << 4).view(np.int8) - np.int8(32)


def _scales_and_minima(data: Bytes) -> tuple[Bytes, Bytes]:
    """Twelve bytes -> eight of each, of 6 bits."""
    scales, minima, rest = _split(data, 4, 4, 4)
    return (
        np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4]),
    )


def _q8_0(blocks: Bytes) -> _Parts:
    scale, codes = _split(blocks, 2, 32)
    return Encoding(8, zero=128), codes ^ 128, [_half(scale)], []


def _q4_0(blocks: Bytes) -> _Parts:
    scale, codes = _split(blocks, 2, 16)
    return Encoding(4, zero=8), _spread(codes, 4, 16), [_half(scale)], []


def _q4_1(blocks: Bytes) -> _Parts:
    scale, least, codes = _split(blocks, 2, 2, 16)
    return Encoding(4), _spread(codes, 4, 16), [_half(scale)], [-_half(least)]


def _q5_0(blocks: Bytes) -> _Parts:
    scale, high, low = _split(blocks, 2, 4, 16)
    return Encoding(5, zero=16), _five_bits(high, low), [_half(scale)], []


def _q5_1(blocks: Bytes) -> _Parts:
    scale, least, high, low = _split(blocks, 2, 2, 4, 16)
    return Encoding(5), _five_bits(high, low), [_half(scale)], [-_half(least)]


def _q2_k(blocks: Bytes) -> _Parts:
    both, codes, scale, offset = _split(blocks, 16, 64, 2, 2)
    scales, minima = (both & 15).view(np.int8), (both >> 4).view(np.int8)
    return Encoding(2), _spread(codes, 2, 32), [_half(scale), scales], [_half(offset), minima]


def _q3_k(blocks: Bytes) -> _Parts:
    high, low, low_scales, high_scales, scale = _split(blocks, 32, 64, 8, 4, 2)
    scales = _signed(_spread(low_scales, 4, 8), _spread(high_scales, 2, 4))
    codes = _spread(low, 2, 32) | _spread(high, 1, 32) << 2
    return Encoding(3, zero=4), codes, [_half(scale), scales], []


def _q4_k(blocks: Bytes) -> _Parts:
    scale, offset, both, codes = _split(blocks, 2, 2, 12, 128)
    scales, minima = _scales_and_minima(both)
    return Encoding(4), _spread(codes, 4, 32), [_half(scale), scales], [_half(offset), minima]


def _q5_k(blocks: Bytes) -> _Parts:
    scale, offset, both, high, low = _split(blocks, 2, 2, 12, 32, 128)
    scales, minima = _scales_and_minima(both)
    codes = _spread(low, 4, 32) | _spread(high, 1, 32) << 4
    return Encoding(5), codes, [_half(scale), scales], [_half(offset), minima]


def _q6_k(blocks: Bytes) -> _Parts:
    low, high, scales, scale = _split(blocks, 128, 64, 16, 2)
    codes = _spread(low, 4, 64) | _spread(high, 2, 32) << 4
    return Encoding(6, zero=32), codes, [_half(scale), scales.view(np.int8)], []


def _iq4_nl(blocks: Bytes) -> _Parts:
    _, codes, scales, _ = _q4_0(blocks)
    return Encoding(4, "iq4"), codes, scales, []


def _iq4_xs(blocks: Bytes) -> _Parts:
    scale, high_scales, low_scales, codes = _split(blocks, 2, 2, 4, 128)
    scales = _signed(_spread(low_scales, 4, 1), _spread(high_scales, 2, 1))
    return Encoding(4, "iq4"), _spread(codes, 4, 16), [_half(scale), scales], []


def _mxfp4(blocks: Bytes) -> _Parts:
    exponent, codes = _split(blocks, 1, 16)
    scale = as_factor_type(torch.from_numpy(exponent))
    return Encoding(4, "e2m1"), _spread(codes, 4, 16), [scale], []


PACKED_TYPES: dict[str, Callable[[Bytes], _Parts]] = {
    **{"Q8_0": _q8_0, "Q4_0": _q4_0, "Q4_1": _q4_1, "Q5_0": _q5_0, "Q5_1": _q5_1},
    **{"Q2_K": _q2_k, "Q3_K": _q3_k, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k},
    **{"IQ4_NL": _iq4_nl, "IQ4_XS": _iq4_xs, "MXFP4": _mxfp4},
}
