"""Attention over the slot pool by the Triton kernels, which keep their own format in the pools.

For a graph, the tile tables are as long as its tokens could ever need, and a launch depends on
nothing but their shapes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.kernels.cuda import attention_kernels as kernels
from logprobe_workers.engine.kernels.interface import Array, Layer
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.kernels.tiles import TILE_COLUMNS, cut_at_images, cut_tiles

SPAN = 256  # positions that are summed apart from the others; a multiple of every tile's keys
_NO_WINDOW = 2**31 - 1
_SMALL_PAIRS = 16  # the fewest rows of a tensor core's product
_MOST_DECODING = 256  # tokens of a graph that has no large tiles at all
_SPLITS = ((8, 16), (32, 4))  # most tokens of a step, and programs that share each one's spans
_MOST_SPLIT_BYTES = 256 << 20


class Tile(NamedTuple):
    pairs: int
    keys: int
    warps: int
    stages: int = 3  # with fewer, Triton does not load a slot's keys ahead
    dims: int = 256  # at most, of a key...
    value_dims: int = 128  # ...and of a value; more spill registers


# By the bytes of one head, from 128 on. All fit the 99 KiB of shared memory of the smaller GPUs.
_TILES = [Tile(128, 64, 8), Tile(128, 64, 8), Tile(64, 32, 4), Tile(32, 16, 2)]
# For DeepSeek's latent. Each tile of a value repeats the scores, which costs more than spilling.
_WIDE_TILE = Tile(64, 16, 4, 2, dims=64, value_dims=256)


class TritonAttention:
    """Gives every segment the same tiles, so one compiled kernel computes all tokens."""

    def __init__(
        self, feed: Feed, table: SlotTable, layers: list[Layer], padded: int | None
    ) -> None:
        self._table, feed = table, cut_at_images(feed)
        self._kinds = list(dict.fromkeys(map(_kind, layers)))
        self.arrays: list[Array] = []  # small and large tiles for each kind of layer
        for group, pairs in self._kinds:
            self.arrays += self._cut(feed, group, pairs, padded)

    def __call__(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, inputs: list[Tensor]
    ) -> Tensor:
        new = [x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value)]
        (tokens, heads, dim), kv_heads, value_dim = query.shape, key.shape[1], value.shape[2]
        rule, tile, pieces = layer.rule, _tile_for(layer), layer.keys.element_size() // 2
        sizes = {"KV_HEADS": kv_heads, "GROUP": layer.group, "DIM": dim, "VALUE_DIM": value_dim}
        queries = query.new_empty((tokens, heads, pieces, dim), dtype=torch.float16)
        stored = queries, layer.keys.view(torch.float16), layer.values.view(torch.float16)
        kernels.write[tokens, cdiv(max(heads * dim, kv_heads * value_dim), kernels.WRITTEN.value)](
            *(*new, *stored, inputs[0]),
            *(stride for x in new for stride in x.stride()[:2]),
            PIECES=pieces,
            enable_fp_fusion=False,
            **sizes,
        )
        outputs = span_outputs = span_softmaxes = query.new_empty((tokens, heads, value_dim))
        # A tile's keys reach back a window from its first token, and may start inside a span.
        spans = cdiv(min(self._table.window, (rule.window or _NO_WINDOW) + _SMALL_PAIRS), SPAN) + 1
        value_columns = _columns(value_dim, tile.value_dims)

        def launch(table: Tensor, tile: Tile, phase: object, splits: int = 1) -> None:
            kernels.attend[len(table), kv_heads * cdiv(value_dim, value_columns), splits](
                *(*stored, outputs, span_outputs, span_softmaxes, table, self._table.slots),
                outputs if layer.sinks is None else layer.sinks,  # without any, it is not read
                *(self._table.slots.stride(0), rule.window or _NO_WINDOW, spans),
                *(float(rule.scale), float(rule.softcap or 0)),
                PIECES=pieces,
                CAPPED=rule.softcap is not None,
                SINKS=layer.sinks is not None,
                TILE_PAIRS=tile.pairs,
                TILE_KEYS=tile.keys,
                TILE_DIM=_columns(dim, tile.dims),
                TILE_VALUE_DIM=value_columns,
                SPAN=SPAN,
                PHASE=phase,
                num_warps=tile.warps,
                num_stages=tile.stages,
                enable_fp_fusion=False,  # or each variant would fuse other operations
                **sizes,
            )

        small, large = inputs[1 + 2 * self._kinds.index(_kind(layer)) :][:2]
        if len(large):
            launch(large, tile, kernels.WHOLE)
        if len(small):
            tile = tile._replace(pairs=_SMALL_PAIRS, warps=2)
            splits = next((count for most, count in _SPLITS if tokens <= most), 1)
            if splits == 1 or outputs.nbytes * spans > _MOST_SPLIT_BYTES:
                launch(small, tile, kernels.WHOLE)
            else:
                span_outputs = query.new_empty((tokens, heads, spans, value_dim))
                span_softmaxes = query.new_empty((tokens, heads, spans, 2))
                launch(small, tile, kernels.SUM_SPANS, min(splits, spans))
                launch(small, tile, kernels.MERGE_SPANS)
        return outputs

    def _cut(self, feed: Feed, group: int, pairs: int, padded: int | None) -> list[Array]:
        large = cut_tiles(feed, group, pairs)
        if padded is not None:  # each segment leaves at most one tile partly empty
            large = _padded(large, padded * group // pairs + min(padded, self._table.rows))
        return [large[:0], large]


class SplitKeyAttention(TritonAttention):
    """Gives small tiles to segments with few (token, head) pairs. A small step cannot fill the GPU,
    so there several programs share such a tile's keys (flash-decoding)."""

    def _cut(self, feed: Feed, group: int, pairs: int, padded: int | None) -> list[Array]:
        is_small = feed.counts * group <= _SMALL_PAIRS
        small = cut_tiles(feed, group, _SMALL_PAIRS, np.flatnonzero(is_small))
        large = cut_tiles(feed, group, pairs, np.flatnonzero(~is_small))
        if padded is None:
            return [small, large]
        most = padded * group // pairs + padded // (_SMALL_PAIRS // group + 1)
        has_large = len(large) > 0 or padded > _MOST_DECODING
        return [_padded(small, padded), _padded(large, most * has_large)]


def _tile_for(layer: Layer) -> Tile:
    if (dim := max(layer.keys.shape[2], layer.values.shape[2])) > _TILES[-1].dims:
        return _WIDE_TILE
    return _TILES[((dim * layer.keys.element_size() - 1) // 128).bit_length()]


def _columns(dim: int, most: int) -> int:
    return int(min(max(next_power_of_2(dim), 16), most))


def _kind(layer: Layer) -> tuple[int, int]:
    return layer.group, _tile_for(layer).pairs


def _padded(table: Array, length: int) -> Array:
    padded = np.zeros((length, TILE_COLUMNS), np.int64)
    padded[: len(table)] = table
    return padded
