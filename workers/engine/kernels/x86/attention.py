"""Attention that reads keys and values where they lie in the slot pool.

A vector's lanes are (token, head) pairs that share a key head. Keys and values then enter one
number at a time, so nothing is gathered or columns, and the softmax runs lane by lane. Blocks
of keys begin at fixed positions: a token's result does not depend on how its prefill was chunked.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.kernels.interface import Array, Layer
from logprobe_workers.engine.kernels.reference.attention import ReferenceAttention
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.kernels.tiles import cut_tiles
from logprobe_workers.engine.kernels.x86.compiling import inlined, parallel, thread_id
from logprobe_workers.engine.kernels.x86.functions import exp, maximum
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    add_outer,
    add_to_rows,
    address,
    atomic_increment,
    fma,
    load,
    offset,
    prefetch,
    splat,
    store,
    where_less,
    zero_tile,
)

_BLOCK_KEYS = 64
_FLOATS_PER_LINE = 16
_NO_WINDOW = 1 << 24  # positions are compared as float32
_LOWEST = float(np.finfo(np.float32).min)  # not -inf: two of those differ by NaN
_NO_SINKS = np.empty(0, np.float32)


class NativeAttention:
    def __init__(
        self, feed: Feed, table: SlotTable, layers: list[Layer], padded: int | None = None
    ) -> None:
        self._slots, self._table = feed.slots, table.on_host
        self._tiles = {group: cut_tiles(feed, group, LANES) for group in {x.group for x in layers}}
        vectors = 1 + max(x.keys.shape[2] + x.values.shape[2] for x in layers) + _BLOCK_KEYS
        # Unlike numpy, torch aligns it to cache lines.
        self._scratch = torch.zeros(torch.get_num_threads(), vectors, LANES).numpy()
        needs_reference = not all(map(_is_supported, layers))
        self._reference = ReferenceAttention(feed, table, layers) if needs_reference else None
        self.arrays: list[Array] = self._reference.arrays if self._reference else []

    def __call__(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, inputs: list[Tensor]
    ) -> Tensor:
        if self._reference is not None and not _is_supported(layer):
            return self._reference(layer, query, key, value, inputs)
        keys, values, rule = layer.keys.numpy(), layer.values.numpy(), layer.rule
        keys[self._slots], values[self._slots] = key.numpy(), value.numpy()
        outputs = np.empty((len(self._slots), layer.heads, values.shape[2]), np.float32)
        sinks = _NO_SINKS if layer.sinks is None else layer.sinks.numpy()
        arrays = np.ascontiguousarray(query.numpy()), keys, values, outputs, sinks
        plan = self._tiles[layer.group], self._table, self._scratch, np.zeros(1, int)
        window = min(rule.window or _NO_WINDOW, _NO_WINDOW)
        _attend(len(self._scratch), arrays, plan, float(rule.scale), window)
        return torch.from_numpy(outputs)


def _is_supported(layer: Layer) -> bool:
    return layer.rule.softcap is None and layer.values.shape[2] % 4 == 0


@parallel
def _attend(arrays: Any, plan: Any, scale: float, window: int) -> None:
    (queries, keys, values, outputs, sinks), (tiles, slots, scratches, counter) = arrays, plan
    scratch = scratches[thread_id()]
    (_, kv_heads, dim), value_dim = keys.shape, values.shape[2]
    group = queries.shape[1] // kv_heads
    positions, columns = scratch[0], scratch[1 : 1 + dim]  # the queries, [dim, pairs]
    sums, weights = scratch[1 + dim :][:value_dim], address(scratch[-_BLOCK_KEYS:])
    while True:
        job = atomic_increment(address(counter))
        if job >= kv_heads * len(tiles):
            return
        kv_head, tile = divmod(job, len(tiles))
        first_row, count, context, row, first_pair = tiles[tile]
        pairs = min(LANES, count * group - first_pair)
        for pair in range(pairs):
            token, head = divmod(first_pair + pair, group)
            positions[pair] = context + token
            for feature in range(dim):
                columns[feature, pair] = queries[first_row + token, kv_head * group + head, feature]
        positions[pairs:] = positions[0]
        sums[:] = 0

        head_keys = offset(address(keys), kv_head * dim), kv_heads * dim, dim
        head_values = offset(address(values), kv_head * value_dim), kv_heads * value_dim, value_dim
        earliest, end = int(positions[0]), int(positions[pairs - 1]) + 1
        first_visible = max(0, earliest + 1 - window)
        peak, mass = splat(_LOWEST), splat(0)
        if len(sinks):
            for pair in range(LANES):
                scratch[-1, pair] = sinks[kv_head * group + (first_pair + pair) % group]
            peak, mass = load(address(scratch[-1])), splat(1)
        for edge in range(first_visible - first_visible % _BLOCK_KEYS, end, _BLOCK_KEYS):
            begin = max(edge, first_visible)  # slots outside the window may hold anything
            block, size = offset(address(slots[row]), begin), min(edge + _BLOCK_KEYS, end) - begin
            if count == 1:  # no other tile has brought these into the cache
                _prefetch_rows(head_keys, block, size)
                _prefetch_rows(head_values, block, size)
            _score(address(columns), head_keys, block, size, scale, weights)
            if begin + size > earliest + 1 or begin < end - window:
                _mask(weights, size, load(address(positions)) - splat(begin), window)
            peak, mass, rescale = _online_softmax(weights, size, peak, mass)
            for feature in range(value_dim):
                at = offset(address(sums), feature * LANES)
                store(at, load(at) * rescale)
            _add_values(weights, head_values, block, size, address(sums))

        for feature in range(value_dim):
            at = offset(address(sums), feature * LANES)
            store(at, load(at) / mass)
        for pair in range(pairs):
            token, head = divmod(first_pair + pair, group)
            for feature in range(value_dim):
                outputs[first_row + token, kv_head * group + head, feature] = sums[feature, pair]


@inlined
def _prefetch_rows(pool: Any, slots: Any, size: int) -> None:
    rows, stride, dim = pool
    for key in range(size):
        for feature in range(0, dim, _FLOATS_PER_LINE):
            prefetch(offset(rows, slots[key] * stride + feature))


@inlined
def _score(queries: Any, pool: Any, slots: Any, size: int, scale: float, scores: Any) -> None:
    """Writes the query-key products, four keys at a time. Past the end the last key repeats."""
    keys, stride, dim = pool
    for key in range(0, size, 4):
        first = offset(keys, slots[key] * stride)
        second = offset(keys, slots[min(key + 1, size - 1)] * stride)
        third = offset(keys, slots[min(key + 2, size - 1)] * stride)
        fourth = offset(keys, slots[min(key + 3, size - 1)] * stride)
        a = b = c = d = splat(0)
        for feature in range(dim):
            query = load(offset(queries, feature * LANES))
            a = fma(splat(first[feature]), query, a)
            b = fma(splat(second[feature]), query, b)
            c = fma(splat(third[feature]), query, c)
            d = fma(splat(fourth[feature]), query, d)
        store(offset(scores, key * LANES), a * splat(scale))
        store(offset(scores, (key + 1) * LANES), b * splat(scale))
        store(offset(scores, (key + 2) * LANES), c * splat(scale))
        store(offset(scores, (key + 3) * LANES), d * splat(scale))


@inlined
def _mask(scores: Any, size: int, positions: Any, window: int) -> None:
    """Applies the causal and sliding-window mask. The queries' `positions` count from key 0."""
    hidden = splat(-np.inf)
    for key in range(size):
        at, distance = offset(scores, key * LANES), positions - splat(key)
        within = where_less(distance, splat(window), load(at), hidden)
        store(at, where_less(distance, splat(0), hidden, within))


@inlined
def _online_softmax(scores: Any, size: int, old_peak: Any, old_mass: Any) -> tuple[Any, Any, Any]:
    """Turns scores into weights. Returns their maximum, their sum, and earlier blocks' factor."""
    peak, mass = old_peak, splat(0)
    for key in range(size):
        peak = maximum(peak, load(offset(scores, key * LANES)))
    for key in range(size):
        at = offset(scores, key * LANES)
        weight = exp(load(at) - peak)
        store(at, weight)
        mass = mass + weight
    rescale = exp(old_peak - peak)
    return peak, fma(old_mass, rescale, mass), rescale


@inlined
def _add_values(weights: Any, pool: Any, slots: Any, size: int, sums: Any) -> None:
    values, stride, dim = pool
    for feature in range(0, dim, 4):
        tile = zero_tile(4)
        for key in range(size):
            value = offset(values, slots[key] * stride + feature)
            tile = add_outer(tile, value, 1, load(offset(weights, key * LANES)))
        add_to_rows(offset(sums, feature * LANES), LANES, tile)
