"""Attention over the slot pool by the Triton kernel."""

import torch
from torch import Tensor

from workers.engine.kernels.cuda.attention_kernels import attend
from workers.engine.kernels.reference.attention import AttentionRule
from workers.engine.kernels.tiles import Tiling
from workers.engine.scheduling.step import Segment

_NO_WINDOW = 2**31 - 1
_SMALLEST_TILE = 16  # of a Triton matrix product


class KernelAttention:
    """Prepared once for a step's segments, then called by every layer."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self._tiling = Tiling(segments)
        self._slots = torch.as_tensor(self._tiling.slots, device=device)
        self._tiles: dict[tuple[int, int], Tensor] = {}

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, rule: AttentionRule
    ) -> Tensor:
        """As `ReferenceAttention`. The pools must be contiguous."""
        constants = kernel_constants(queries, keys, values, rule, self._tiling.longest)
        shape = constants["GROUP"], constants["TILE_PAIRS"]
        if shape not in self._tiles:
            self._tiles[shape] = torch.as_tensor(self._tiling.cut(*shape), device=queries.device)
        tiles = self._tiles[shape]
        outputs = queries.new_empty((*queries.shape[:2], values.shape[2]))
        attend[len(tiles), keys.shape[1]](
            *(queries.contiguous(), keys, values, outputs, tiles, self._slots),
            *(float(rule.scale), float(rule.softcap or 0), rule.window or _NO_WINDOW),
            **constants,
        )
        return outputs


def kernel_constants(
    queries: Tensor, keys: Tensor, values: Tensor, rule: AttentionRule, longest: int
) -> dict[str, int]:
    """What a launch is compiled for. A layer has two variants: for decoding, and for prompts."""
    (_, kv_heads, dim), value_dim = keys.shape, values.shape[2]
    group = queries.shape[1] // kv_heads
    padded_dim, padded_value_dim = _padded(dim), _padded(value_dim)
    # Tiles shrink as heads grow, to fit the 99 KiB of shared memory of the smaller GPUs.
    head_bytes = max(padded_dim, padded_value_dim) * keys.element_size()
    pairs, tile_keys = (
        (128, 64) if head_bytes <= 256 else (64, 32) if head_bytes <= 512 else (32, 16)
    )
    if keys.dtype == torch.float32:  # its exact product runs in registers, not on tensor cores
        pairs, tile_keys = 32, min(tile_keys, 32)
    if longest == 1:
        pairs = min(pairs, _padded(group))
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": dim,
        "VALUE_DIM": value_dim,
        "PADDED_DIM": padded_dim,
        "PADDED_VALUE_DIM": padded_value_dim,
        "CAPPED": rule.softcap is not None,
        "TILE_PAIRS": pairs,
        "TILE_KEYS": tile_keys,
        "num_warps": 8 if pairs * head_bytes >= 32768 else 4,
        "num_stages": 2,
    }


def _padded(size: int) -> int:
    return max(_SMALLEST_TILE, 1 << (size - 1).bit_length())
