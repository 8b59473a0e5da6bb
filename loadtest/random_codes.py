"""Random packed weights for a benchmark. Their scales are powers of two, so bfloat16 holds their
values; a kernel's time does not depend on that."""

from typing import Any

import torch
from torch import bfloat16, float16, int8, nn, uint8

from logprobe_workers.checkpoints.packing.codes import Encoding, pack_codes
from logprobe_workers.checkpoints.packing.tensor import PackedTensor
from logprobe_workers.checkpoints.packing.weights import Factor, PackedWeights

_Factors = list[tuple[torch.dtype, int, float]]  # each one's type, span and value

# The encoding, the scales and the offsets.
FORMATS: dict[str, tuple[Encoding, _Factors, _Factors]] = {
    "Q8_0": (Encoding(8, zero=128), [(float16, 32, 2**-12)], []),
    "Q4_K": (
        Encoding(4),
        [(float16, 256, 2**-8), (uint8, 32, 1)],
        [(float16, 256, 2**-9), (uint8, 32, 15)],
    ),
    "Q6_K": (Encoding(6, zero=32), [(float16, 256, 2**-10), (int8, 16, 1)], []),
    "AWQ": (Encoding(4), [(float16, 128, 2**-8)], [(float16, 128, 2**-8), (uint8, 128, 8)]),
    "MXFP4": (Encoding(4, "e2m1"), [(bfloat16, 32, 2**-7)], []),
}


@torch.no_grad()
def pack_randomly(model: Any, name: str) -> dict[str, nn.Parameter]:
    """Returns packed weights for the model's matrices, by path, and gives it their values."""
    packed = {}
    for path, weight in model.named_parameters():
        if weight.ndim > 1 and "conv" not in path:
            own = PackedTensor(_random_weights(name, weight.flatten(0, -2))).view(weight.shape)
            weight.copy_(own)
            packed[id(weight)] = nn.Parameter(own, requires_grad=False)
    paths = model.named_parameters(remove_duplicate=False)
    return {path: packed[id(weight)] for path, weight in paths if id(weight) in packed}


def _random_weights(name: str, like: torch.Tensor) -> PackedWeights:
    (encoding, *factors), (rows, depth) = FORMATS[name], like.shape
    codes = torch.randint_like(like, 2**encoding.bits, dtype=uint8)
    scales, offsets = (
        tuple(
            Factor(like.new_full((rows, -(-depth // span)), value, dtype=dtype), span)
            for dtype, span, value in kinds
        )
        for kinds in factors
    )
    return PackedWeights(encoding, depth, pack_codes(codes, encoding.bits), scales, offsets)
