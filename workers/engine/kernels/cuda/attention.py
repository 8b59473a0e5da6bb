"""Attention over the slot pool by the Triton kernels.

Segments with few (token, head) pairs get small tiles, the others large ones. For a graph, the tile
tables are as long as its tokens could ever need, and a launch depends on nothing but their shapes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.kernels.cuda import attention_kernels as kernels
from logprobe_workers.engine.kernels.interface import Array, Layer
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.kernels.tiles import TILE_COLUMNS, cut_tiles

_NO_WINDOW = 2**31 - 1
_SMALL_PAIRS = 16  # the fewest rows of a Triton matrix product
_MOST_DECODING = 256  # tokens of a graph that has no large tiles at all


class Tile(NamedTuple):
    pairs: int
    keys: int
    warps: int
    stages: int


# By the bytes of one head, from 128 on. All fit the 99 KiB of shared memory of the smaller GPUs.
_SMALL_TILES = [Tile(16, 64, 4, 3), Tile(16, 64, 4, 3), Tile(16, 32, 4, 2), Tile(16, 16, 4, 2)]
_LARGE_TILES = [Tile(128, 64, 4, 3), Tile(128, 64, 8, 2), Tile(64, 32, 4, 2), Tile(32, 16, 4, 2)]
_LATENT_TILE = Tile(16, 16, 8, 1)  # DeepSeek's 576 are padded to 1,024


class TritonAttention:
    splits: tuple[tuple[int, int], ...] = ()  # (most tokens of a step, parts of each one's keys)

    def __init__(
        self, feed: Feed, table: SlotTable, layers: list[Layer], padded: int | None
    ) -> None:
        self._table = table.slots
        self._kinds = list(dict.fromkeys(_kind(layer) for layer in layers))
        self.arrays: list[Array] = []  # small and large tiles for each kind of layer
        for group, large_pairs in self._kinds:
            is_small = feed.counts * group <= _SMALL_PAIRS
            small = cut_tiles(feed, group, _SMALL_PAIRS, np.flatnonzero(is_small))
            large = cut_tiles(feed, group, large_pairs, np.flatnonzero(~is_small))
            if padded is not None:
                # Each large segment leaves at most one tile partly empty.
                most = padded * group // large_pairs + padded // (_SMALL_PAIRS // group + 1)
                has_large = len(large) > 0 or padded > _MOST_DECODING
                small, large = _padded(small, padded), _padded(large, most * has_large)
            self.arrays += [small, large]

    def __call__(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, inputs: list[Tensor]
    ) -> Tensor:
        query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
        tokens, heads, rule, sizes = len(query), layer.heads, layer.rule, layer_sizes(layer)
        kernels.write[(tokens,)](
            *(key, value, layer.keys, layer.values, inputs[0]),
            *(*key.stride()[:2], *value.stride()[:2]),
            PADDED_HEADS=_power_of_two(key.shape[1]),
            **sizes,
        )
        tables = inputs[1 + 2 * self._kinds.index(_kind(layer)) :][:2]
        splits = 1
        if not len(tables[1]):
            splits = next((count for most, count in self.splits if tokens <= most), 1)
        outputs = parts = log_totals = query.new_empty((tokens, heads, value.shape[2]))
        if splits > 1:
            parts = query.new_empty((tokens, heads, splits, value.shape[2]), dtype=torch.float32)
            log_totals = parts.new_empty((tokens, heads, splits))
        for table, tile in zip(tables, tiles_for(layer), strict=True):
            if len(table):
                kernels.attend[len(table), key.shape[1], splits](
                    *(query, layer.keys, layer.values, parts, log_totals, table, self._table),
                    query if layer.sinks is None else layer.sinks,  # without any, it is not read
                    *(*query.stride()[:2], self._table.stride(0), rule.window or _NO_WINDOW),
                    *(float(rule.scale), float(rule.softcap or 0)),
                    GROUP=layer.group,
                    CAPPED=rule.softcap is not None,
                    SINKS=layer.sinks is not None,
                    WINDOWED=rule.window is not None,
                    TILE_PAIRS=tile.pairs,
                    TILE_KEYS=tile.keys,
                    SPLITS=splits,
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                    **sizes,
                )
        if splits > 1:
            kernels.merge[(tokens * heads,)](
                *(parts, log_totals, outputs, value.shape[2], sizes["PADDED_VALUE_DIM"], splits),
                num_warps=1,
            )
        return outputs


class SplitKeyAttention(TritonAttention):
    """Splits each sequence's keys (flash-decoding), since few sequences cannot fill the GPU."""

    splits = ((8, 16), (32, 4))


def layer_sizes(layer: Layer) -> dict[str, int]:
    (_, kv_heads, dim), value_dim = layer.keys.shape, layer.values.shape[2]
    return {
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "VALUE_DIM": value_dim,
        "PADDED_DIM": _power_of_two(max(dim, _SMALL_PAIRS)),
        "PADDED_VALUE_DIM": _power_of_two(max(value_dim, _SMALL_PAIRS)),
    }


def tiles_for(layer: Layer) -> tuple[Tile, Tile]:
    if (dim := max(layer.keys.shape[2], layer.values.shape[2])) > 512:
        return _LATENT_TILE, _LATENT_TILE
    head_bytes = dim * layer.keys.element_size()
    size = min(((head_bytes - 1) // 128).bit_length(), len(_SMALL_TILES) - 1)
    small, large = _SMALL_TILES[size], _LARGE_TILES[size]
    if layer.keys.dtype == torch.float32:  # its exact product runs in registers
        return Tile(16, min(32, small.keys), 4, 2), Tile(32, min(32, large.keys), 4, 2)
    return small, large


def _kind(layer: Layer) -> tuple[int, int]:
    return layer.group, tiles_for(layer)[1].pairs


def _padded(table: Array, length: int) -> Array:
    padded = np.zeros((length, TILE_COLUMNS), np.int64)
    padded[: len(table)] = table
    return padded


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
