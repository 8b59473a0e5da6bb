"""Attention over the slot pool by the Triton kernel, and the check that it must pass first."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.engine.attention import AttentionRule, ReferenceAttention
from workers.engine.kernel import attend
from workers.engine.packed import Layer
from workers.engine.runner import UnsupportedModelError
from workers.engine.step import Segment

_NO_WINDOW = 2**31 - 1
_SMALLEST_TILE = 16  # of a Triton matrix product
# The largest error of an output, where values have a spread of 1.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


class KernelAttention:
    """Prepared once for a step's segments, then called by every layer."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self._counts = np.array([segment.new_count for segment in segments])
        self._lengths = np.array([len(segment.slots) for segment in segments])
        self._longest = int(self._counts.max())
        slots = np.concatenate([segment.slots for segment in segments], dtype=np.int32)
        self._slots = torch.as_tensor(slots, device=device)
        self._tiles: dict[tuple[int, int], Tensor] = {}

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, rule: AttentionRule
    ) -> Tensor:
        """As `ReferenceAttention`. The pools must be contiguous."""
        constants = kernel_constants(queries, keys, values, rule, self._longest)
        shape = constants["GROUP"], constants["TILE_PAIRS"]
        if shape not in self._tiles:
            self._tiles[shape] = torch.as_tensor(self._cut(*shape), device=queries.device)
        tiles = self._tiles[shape]
        outputs = queries.new_empty((*queries.shape[:2], values.shape[2]))
        attend[len(tiles), keys.shape[1]](
            *(queries.contiguous(), keys, values, outputs, tiles, self._slots),
            *(float(rule.scale), float(rule.softcap or 0), rule.window or _NO_WINDOW),
            **constants,
        )
        return outputs

    def _cut(self, group: int, tile_pairs: int) -> NDArray[np.int32]:
        counts, lengths = self._counts, self._lengths
        tiles = -(-counts * group // tile_pairs)
        columns = [counts.cumsum() - counts, counts, lengths - counts, lengths.cumsum() - lengths]
        first_pairs = (np.arange(tiles.sum()) - (tiles.cumsum() - tiles).repeat(tiles)) * tile_pairs
        table = np.column_stack([*(column.repeat(tiles) for column in columns), first_pairs])
        # Later tiles have more keys. Started first, they do not keep the others waiting.
        return table[::-1].astype(np.int32, order="C")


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


@torch.inference_mode()
def check_kernel(layers: list[Layer]) -> None:
    """Compile both variants for each kind of layer, and compare them with the reference. The
    model's own comparison is too short to cross a tile or a window."""
    kinds = {(x.heads, x.keys.shape[1:], x.values.shape[1:], x.rule): x for x in layers}
    slots = np.random.default_rng(0).permutation(300)
    branch = np.concatenate([slots[:70], slots[200:203]])
    prompts = [Segment(slots[:200], slots[:200], 50), Segment(branch, branch, 70)]
    decoding = [Segment(path, path, len(path) - 1) for path in (slots[:200], branch, slots[:1])]
    for layer in kinds.values():
        rule = replace(layer.rule, window=layer.rule.window and min(layer.rule.window, 90))
        for segments in (prompts, decoding):
            error = _error(layer, rule, segments, len(slots))
            if not error <= _TOLERANCE[layer.keys.dtype]:
                raise UnsupportedModelError(f"it differs from PyTorch's attention by {error:.2g}")


def _error(layer: Layer, rule: AttentionRule, segments: list[Segment], pool: int) -> float:
    generator, device = torch.Generator().manual_seed(0), layer.keys.device
    tokens, dim = sum(segment.new_count for segment in segments), layer.keys.shape[2]
    queries = torch.randn(tokens, layer.heads, dim, generator=generator) / (rule.scale * dim**0.5)
    keys = torch.randn(pool, *layer.keys.shape[1:], generator=generator)
    values = torch.randn(pool, *layer.values.shape[1:], generator=generator)
    queries, keys, values = (tensor.to(layer.keys) for tensor in (queries, keys, values))
    actual = KernelAttention(segments, device)(queries, keys, values, rule)
    expected = ReferenceAttention(segments, device)(
        queries.float(), keys.float(), values.float(), rule
    )
    return float((actual - expected).abs().max())
