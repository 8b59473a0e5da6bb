"""Attention that reads keys and values where they lie in the slot pool.

A job is one key head and a tile of a segment's (token, head) pairs. Blocks of keys begin at fixed
positions, and a pair's sums run over fixed lanes, so its result does not depend on its tile.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.kernels.interface import Array, Layer
from logprobe_workers.engine.kernels.program import AttentionRule
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.kernels.tiles import TILE_COLUMNS, cut_tiles
from logprobe_workers.engine.kernels.x86.compiling import barrier, inlined, thread_rows
from logprobe_workers.engine.kernels.x86.functions import (
    copy_padded,
    copy_row,
    exp,
    maximum,
    store_some,
    tanh,
)
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    SQUARE,
    TILE_ROWS,
    add_lanes,
    add_outer,
    add_to_rows,
    atomic_increment,
    fma,
    lane,
    lane_numbers,
    load,
    max_lane,
    offset,
    pointer_like,
    prefetch,
    splat,
    store,
    store_rows,
    transpose,
    where_less,
    zero_tile,
)
from logprobe_workers.engine.kernels.x86.stages import (
    ABSOLUTE,
    Frame,
    Place,
    as_words,
    floats,
    integers,
    locate,
    own_scratch,
    read_frame,
    reader,
    run_stages,
    stage_kernel,
)

_TILE_PAIRS = 96
_BLOCK_KEYS = 128
# Rows of a power of two would share a few sets of the cache.
_KEY_STRIDE, _PAIR_STRIDE = _BLOCK_KEYS + 16, _TILE_PAIRS + 16
_NO_WINDOW = 1 << 24  # positions are compared as float32
_LOWEST = float(np.finfo(np.float32).min)  # not -inf: two of those differ by NaN


class AttendRecord(NamedTuple):
    """The part of a call that is the same in every step."""

    layer: int  # its place among the frame's `Plan`s
    query: Place
    key: Place
    value: Place
    output: Place
    kv_heads: int
    group: int
    dim: int
    value_dim: int
    window: int
    scale: float
    softcap: float  # or 0

    @classmethod
    def of(
        cls, layer: int, rule: AttentionRule, places: list[Place], shapes: list[tuple[int, ...]]
    ) -> "AttendRecord":
        """`places` and `shapes` are a token's query, key, value and output."""
        (query, key, value, output), ((heads, dim), (kv_heads, _), (_, value_dim), _) = (
            places,
            shapes,
        )
        sizes = kv_heads, heads // kv_heads, dim, value_dim
        window, softcap = min(rule.window or _NO_WINDOW, _NO_WINDOW), float(rule.softcap or 0)
        return cls(layer, query, key, value, output, *sizes, window, float(rule.scale), softcap)

    @property
    def scratch_bytes(self) -> int:
        dim, value_dim = (size + -size % LANES for size in (self.dim, self.value_dim))
        return int(4 * _layout.py_func(dim, value_dim)[-1])  # type: ignore[attr-defined]


class Plan(NamedTuple):
    """One layer's pools, and a step's work on them."""

    keys: int
    values: int
    sinks: int  # or 0
    tiles: int
    tile_count: int
    new_slots: int
    table: int  # int32
    table_stride: int


_read_record, _read_plan = reader(AttendRecord), reader(Plan)


class NativeAttention:
    def __init__(
        self, feed: Feed, table: SlotTable, layers: list[Layer], padded: int | None = None
    ) -> None:
        self.arrays: list[Array] = []
        self._slots, self._table = np.ascontiguousarray(feed.slots, np.int64), table.on_host
        self._tiles = {x: cut_tiles(feed, x, _TILE_PAIRS) for x in {x.group for x in layers}}
        shared = self._slots.ctypes.data, self._table.ctypes.data, self._table.shape[1]
        self._work = {
            x: (tiles.ctypes.data, len(tiles), *shared) for x, tiles in self._tiles.items()
        }

    def plan(self, layer: Layer) -> tuple[int, ...]:
        """The fields of the layer's `Plan`."""
        sinks = 0 if layer.sinks is None else layer.sinks.data_ptr()
        return layer.keys.data_ptr(), layer.values.data_ptr(), sinks, *self._work[layer.group]

    def __call__(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, inputs: list[Tensor]
    ) -> Tensor:
        output = torch.empty(len(query), layer.heads, layer.values.shape[2])
        parts = [part.float().contiguous() for part in (query, key, value, output)]
        places = [Place(ABSOLUTE, part.data_ptr(), 0, part[0].nbytes) for part in parts]
        record = AttendRecord.of(0, layer.rule, places, [part.shape[1:] for part in parts])
        plan = np.array(self.plan(layer))
        scratch = torch.empty(torch.get_num_threads(), record.scratch_bytes, dtype=torch.uint8)
        frame = Frame(len(query), 0, scratch.data_ptr(), scratch.stride(0), plan.ctypes.data)
        words = as_words(record)
        run_stages(len(scratch), np.array([[attend(layer.keys.dtype), words.ctypes.data]]), frame)
        return output


@inlined
def _layout(dim: int, value_dim: int) -> Any:
    """Where a thread's arrays begin, in floats, and their end. The sizes are whole vectors."""
    queries = SQUARE * dim  # after the rows that wait to be transposed; [dim, pairs]
    keys = queries + dim * _PAIR_STRIDE  # [dim, keys]
    values = keys + dim * _KEY_STRIDE  # [value dim / LANES, keys, LANES]
    scores = values + _BLOCK_KEYS * value_dim  # [TILE_ROWS, keys]
    sums = scores + TILE_ROWS * _KEY_STRIDE  # [pairs, value dim]
    masses = sums + _TILE_PAIRS * value_dim  # [pairs, LANES], added up at the end
    peaks = masses + _TILE_PAIRS * LANES  # [pairs]
    return queries, keys, values, scores, sums, masses, peaks, peaks + _TILE_PAIRS


@stage_kernel
def attend(record: int, frame_at: int, counter: Any, like: Any) -> None:
    stage, frame = _read_record(record, 0), read_frame(frame_at, 0)
    plan = _read_plan(frame.attention, stage.layer)
    for token in thread_rows(frame.tokens):
        slot = integers(plan.new_slots)[token]
        for place, pool, dim in (
            (stage.key, plan.keys, stage.dim),
            (stage.value, plan.values, stage.value_dim),
        ):
            target = offset(pointer_like(like, pool), slot * stage.kv_heads * dim)
            copy_row(floats(locate(frame, 0, place, token)), target, stage.kv_heads * dim)
    barrier()
    while True:
        job = atomic_increment(counter)
        if job >= stage.kv_heads * plan.tile_count:
            return
        tile, kv_head = divmod(job, stage.kv_heads)
        _attend_tile(
            stage, frame, plan, like, offset(integers(plan.tiles), tile * TILE_COLUMNS), kv_head
        )


@inlined
def _attend_tile(stage: Any, frame: Any, plan: Any, like: Any, tile: Any, kv_head: int) -> None:
    first_token, count, context, first_pair = tile[0], tile[1], tile[2], tile[4]
    slots = offset(pointer_like(np.int32(0), plan.table), tile[3] * plan.table_stride)
    group, dim, value_dim = stage.group, stage.dim, stage.value_dim
    wide, value_wide = dim + -dim % LANES, value_dim + -value_dim % LANES
    rows, starts = floats(own_scratch(frame)), _layout(wide, value_wide)
    queries, keys, values = (
        offset(rows, starts[0]),
        offset(rows, starts[1]),
        offset(rows, starts[2]),
    )
    scores, sums = offset(rows, starts[3]), offset(rows, starts[4])
    masses, peaks = offset(rows, starts[5]), offset(rows, starts[6])

    pairs = min(_TILE_PAIRS, count * group - first_pair)
    for pair in range(pairs):
        token, head = divmod(first_pair + pair, group)
        head += kv_head * group
        query = floats(locate(frame, 0, stage.query, first_token + token))
        copy_padded(offset(query, head * dim), offset(rows, pair % SQUARE * wide), dim)
        if pair % SQUARE == SQUARE - 1 or pair == pairs - 1:
            _transpose(rows, dim, wide, offset(queries, pair - pair % SQUARE), _PAIR_STRIDE)
        peaks[pair] = floats(plan.sinks)[head] if plan.sinks else _LOWEST
        store(offset(masses, pair * LANES), splat(0))
        masses[pair * LANES] = 1 if plan.sinks else 0
    for at in range(0, pairs * value_wide, LANES):
        store(offset(sums, at), splat(0))

    key_pool = offset(pointer_like(like, plan.keys), kv_head * dim)
    value_pool = offset(pointer_like(like, plan.values), kv_head * value_dim)
    end = context + (first_pair + pairs - 1) // group + 1
    first_visible = max(0, context + first_pair // group + 1 - stage.window)
    for edge in range(first_visible - first_visible % _BLOCK_KEYS, end, _BLOCK_KEYS):
        # Slots outside the window may hold anything.
        begin, stop = max(0, first_visible - edge), min(_BLOCK_KEYS, end - edge)
        for key in range(begin, stop):
            cell, upcoming = slots[edge + key], slots[min(edge + key + SQUARE, end - 1)]
            _prefetch_row(offset(key_pool, upcoming * stage.kv_heads * dim), dim)
            _prefetch_row(offset(value_pool, upcoming * stage.kv_heads * value_dim), value_dim)
            source = offset(key_pool, cell * stage.kv_heads * dim)
            copy_padded(source, offset(rows, key % SQUARE * wide), dim)
            if key % SQUARE == SQUARE - 1 or key == stop - 1:
                _transpose(rows, dim, wide, offset(keys, key - key % SQUARE), _KEY_STRIDE)
            source = offset(value_pool, cell * stage.kv_heads * value_dim)
            for at in range(0, value_dim, LANES):
                target = offset(values, at * _BLOCK_KEYS + key * LANES)
                copy_padded(offset(source, at), target, min(LANES, value_dim - at))
        pair = 0
        while pair < pairs:
            left = pairs - pair
            size = TILE_ROWS if left >= TILE_ROWS else 4 if left >= 3 else 1
            real = min(size, left)
            seen = min(stop, context + (first_pair + pair + real - 1) // group + 1 - edge)
            first = begin - begin % LANES
            for at in range(first, seen, LANES):
                _score(size, offset(queries, pair), offset(keys, at), dim, offset(scores, at))
            for place in range(pair, pair + real if seen > begin else 0):
                last = context + (first_pair + place) // group - edge
                row = offset(scores, (place - pair) * _KEY_STRIDE)
                rescale = _soften(
                    stage,
                    row,
                    first,
                    seen,
                    last,
                    offset(peaks, place),
                    offset(masses, place * LANES),
                )
                for at in range(place * value_wide, (place + 1) * value_wide, LANES):
                    store(offset(sums, at), load(offset(sums, at)) * rescale)
            for at in range(0, value_dim if seen > begin else 0, LANES):
                target = offset(sums, pair * value_wide + at)
                _mix(
                    size, scores, offset(values, at * _BLOCK_KEYS), begin, seen, target, value_wide
                )
            pair += real

    for pair in range(pairs):
        token, head = divmod(first_pair + pair, group)
        output = floats(locate(frame, 0, stage.output, first_token + token))
        output = offset(output, (kv_head * group + head) * value_dim)
        mass = splat(add_lanes(load(offset(masses, pair * LANES))))
        for at in range(0, value_dim, LANES):
            total = load(offset(sums, pair * value_wide + at))
            store_some(offset(output, at), total / mass, value_dim - at)


@inlined
def _prefetch_row(row: Any, size: int) -> None:
    for at in range(0, size, 16):
        prefetch(offset(row, at))


@inlined
def _transpose(rows: Any, dim: int, stride: int, columns: Any, column_stride: int) -> None:
    for at in range(0, dim, SQUARE):
        transpose(offset(rows, at), stride, offset(columns, at * column_stride), column_stride)


@inlined
def _score(size: int, queries: Any, keys: Any, dim: int, scores: Any) -> None:
    """The products of `size` pairs with one vector of keys."""
    if size == TILE_ROWS:
        _score_tile(zero_tile(TILE_ROWS), queries, keys, dim, scores)
    elif size == 4:
        _score_tile(zero_tile(4), queries, keys, dim, scores)
    else:
        _score_tile(zero_tile(1), queries, keys, dim, scores)


@inlined
def _score_tile(tile: Any, queries: Any, keys: Any, dim: int, scores: Any) -> None:
    for feature in range(dim):
        column = offset(queries, feature * _PAIR_STRIDE)
        tile = add_outer(tile, column, 1, load(offset(keys, feature * _KEY_STRIDE)))
    store_rows(scores, _KEY_STRIDE, tile)


@inlined
def _soften(stage: Any, scores: Any, first: int, end: int, last: int, peak: Any, mass: Any) -> Any:
    """One step of a pair's online softmax: turns its scores into weights, and returns the factor
    for earlier blocks. It sees the keys up to `last`."""
    hidden, peaks = splat(-np.inf), splat(peak[0])
    for at in range(first, end, LANES):
        score = load(offset(scores, at)) * splat(stage.scale)
        if stage.softcap:
            score = tanh(score / splat(stage.softcap)) * splat(stage.softcap)
        if at + LANES - 1 > last or last - at >= stage.window:
            distance = splat(last - at) - lane_numbers()
            score = where_less(distance, splat(stage.window), score, hidden)
            score = where_less(distance, splat(0), hidden, score)
        store(offset(scores, at), score)
        peaks = maximum(peaks, score)
    peaks, total = splat(max_lane(peaks)), splat(0)
    for at in range(first, end, LANES):
        weight = exp(load(offset(scores, at)) - peaks)
        store(offset(scores, at), weight)
        total = total + weight
    rescale = exp(splat(peak[0]) - peaks)
    peak[0] = lane(peaks, 0)
    store(mass, fma(load(mass), rescale, total))
    return rescale


@inlined
def _mix(
    size: int, weights: Any, values: Any, begin: int, end: int, sums: Any, stride: int
) -> None:
    """Adds the weighted values, for `size` pairs and one vector of features."""
    if size == TILE_ROWS:
        add_to_rows(sums, stride, _mix_tile(zero_tile(TILE_ROWS), weights, values, begin, end))
    elif size == 4:
        add_to_rows(sums, stride, _mix_tile(zero_tile(4), weights, values, begin, end))
    else:
        add_to_rows(sums, stride, _mix_tile(zero_tile(1), weights, values, begin, end))


@inlined
def _mix_tile(tile: Any, weights: Any, values: Any, begin: int, end: int) -> Any:
    for key in range(begin, end):
        tile = add_outer(tile, offset(weights, key), _KEY_STRIDE, load(offset(values, key * LANES)))
    return tile
