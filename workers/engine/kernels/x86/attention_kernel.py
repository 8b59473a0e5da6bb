"""Attention that reads keys and values where they lie in the slot pool.

A job is a tile of a segment's (token, head) pairs. Blocks of keys begin at fixed
positions, and a pair's sums run over fixed lanes, so its result does not depend on its tile.
"""

from typing import Any, NamedTuple

import numpy as np

from logprobe_workers.engine.kernels.program import AttentionRule
from logprobe_workers.engine.kernels.tiles import TILE_COLUMNS
from logprobe_workers.engine.kernels.x86.compiling import (
    barrier,
    inlined,
    thread_count,
    thread_rows,
)
from logprobe_workers.engine.kernels.x86.functions import (
    copy_padded,
    copy_row,
    exp,
    load_some,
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
    Place,
    floats,
    integers,
    locate,
    own_scratch,
    read_frame,
    reader,
    stage_kernel,
)

TILE_PAIRS = 96
_BLOCK_KEYS = 128
# Rows of a power of two would share a few sets of the cache.
_KEY_STRIDE, _PAIR_STRIDE = _BLOCK_KEYS + 16, TILE_PAIRS + 16
_JOBS_PER_THREAD = 4
_PREFETCHED_KEYS = 16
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
        return int(_arrays.py_func(0, self.dim, self.value_dim).end)  # type: ignore[attr-defined]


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


class _Arrays(NamedTuple):
    """A thread's scratch memory. `dim` and `value dim` are padded to whole vectors."""

    rows: int  # [SQUARE, dim], which wait to be transposed
    queries: int  # [dim, pairs]
    keys: int  # [dim, keys]
    values: int  # [value dim / LANES, keys, LANES]
    scores: int  # [TILE_ROWS, keys]
    sums: int  # [pairs, value dim]
    masses: int  # [pairs, LANES], added up at the end
    peaks: int  # [pairs]
    end: int


class _Tile(NamedTuple):
    """Some of a segment's (token, head of a group) pairs."""

    first_token: int  # of the segment, in the step
    context: int  # that token's position
    first_pair: int
    pairs: int
    seen_by_all: int  # a position, which within an image lies beyond their own
    slots: Any


@inlined
def _arrays(rows: int, dim: int, value_dim: int) -> Any:
    """The addresses of `_Arrays`, from the first one on."""
    dim, value_dim = dim + -dim % LANES, value_dim + -value_dim % LANES
    queries = rows + 4 * SQUARE * dim
    keys = queries + 4 * dim * _PAIR_STRIDE
    values = keys + 4 * dim * _KEY_STRIDE
    scores = values + 4 * _BLOCK_KEYS * value_dim
    sums = scores + 4 * TILE_ROWS * _KEY_STRIDE
    masses = sums + 4 * TILE_PAIRS * value_dim
    peaks = masses + 4 * TILE_PAIRS * LANES
    return _Arrays(rows, queries, keys, values, scores, sums, masses, peaks, peaks + 4 * TILE_PAIRS)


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
    arrays = _arrays(own_scratch(frame), stage.dim, stage.value_dim)
    # A slot's heads lie together, so one thread takes them all, if that leaves enough jobs.
    jobs_of_tile = 1 if plan.tile_count >= _JOBS_PER_THREAD * thread_count() else stage.kv_heads
    while True:
        number, part = divmod(atomic_increment(counter), jobs_of_tile)
        if number >= plan.tile_count:
            return
        row = offset(integers(plan.tiles), number * TILE_COLUMNS)
        slots = offset(pointer_like(np.int32(0), plan.table), row[3] * plan.table_stride)
        pairs = min(TILE_PAIRS, row[1] * stage.group - row[4])
        tile = _Tile(row[0], row[2], row[4], pairs, row[5], slots)
        for kv_head in range(part, stage.kv_heads, jobs_of_tile):
            _begin(stage, frame, plan, arrays, tile, kv_head)
            end = _last_key(stage, tile, tile.pairs - 1) + 1
            first = max(0, _position(stage, tile, 0) + 1 - stage.window)
            for edge in range(first - first % _BLOCK_KEYS, end, _BLOCK_KEYS):
                # Slots outside the window may hold anything.
                keys = max(first, edge), min(edge + _BLOCK_KEYS, end)
                _gather(stage, plan, like, arrays, tile.slots, kv_head, keys, end)
                _add_block(stage, arrays, tile, edge, keys[0] - edge, keys[1] - edge)
            _finish(stage, frame, arrays, tile, kv_head)


@inlined
def _position(stage: Any, tile: Any, pair: int) -> Any:
    return tile.context + (tile.first_pair + pair) // stage.group


@inlined
def _last_key(stage: Any, tile: Any, pair: int) -> Any:
    return max(_position(stage, tile, pair), tile.seen_by_all)


@inlined
def _begin(stage: Any, frame: Any, plan: Any, arrays: Any, tile: Any, kv_head: int) -> None:
    """Gathers the queries, and starts their softmax: empty, or with its sink."""
    for pair in range(tile.pairs):
        token, head = divmod(tile.first_pair + pair, stage.group)
        head += kv_head * stage.group
        query = offset(
            floats(locate(frame, 0, stage.query, tile.first_token + token)), head * stage.dim
        )
        _add_column(query, stage.dim, arrays.rows, arrays.queries, _PAIR_STRIDE, pair, tile.pairs)
        floats(arrays.peaks)[pair] = floats(plan.sinks)[head] if plan.sinks else _LOWEST
        store(offset(floats(arrays.masses), pair * LANES), splat(0))
        floats(arrays.masses)[pair * LANES] = 1 if plan.sinks else 0
    for at in range(0, tile.pairs * (stage.value_dim + -stage.value_dim % LANES), LANES):
        store(offset(floats(arrays.sums), at), splat(0))


@inlined
def _gather(
    stage: Any, plan: Any, like: Any, arrays: Any, slots: Any, kv_head: int, keys: Any, end: int
) -> None:
    """Copies a block's range of keys and values as float32. The last block ends at `end`."""
    dim, value_dim, edge = stage.dim, stage.value_dim, keys[0] - keys[0] % _BLOCK_KEYS
    key_pool, value_pool = pointer_like(like, plan.keys), pointer_like(like, plan.values)
    for key in range(keys[0], keys[1]):
        cell = slots[min(key + _PREFETCHED_KEYS, end - 1)] * stage.kv_heads + kv_head
        _prefetch_row(offset(key_pool, cell * dim), dim)
        _prefetch_row(offset(value_pool, cell * value_dim), value_dim)
        cell, place = slots[key] * stage.kv_heads + kv_head, key - edge
        row = offset(key_pool, cell * dim)
        _add_column(row, dim, arrays.rows, arrays.keys, _KEY_STRIDE, place, keys[1] - edge)
        for at in range(0, value_dim, LANES):
            values = load_some(offset(value_pool, cell * value_dim + at), value_dim - at)
            store(offset(floats(arrays.values), at * _BLOCK_KEYS + place * LANES), values)


@inlined
def _add_block(stage: Any, arrays: Any, tile: Any, edge: int, begin: int, stop: int) -> None:
    """Takes the gathered keys from `begin` to `stop` into every pair's online softmax and sums."""
    scores, sums, keys = floats(arrays.scores), floats(arrays.sums), floats(arrays.keys)
    stride, first, pair = stage.value_dim + -stage.value_dim % LANES, begin - begin % LANES, 0
    factors = floats(arrays.rows)  # by which each row's earlier blocks shrink
    while pair < tile.pairs:
        left = tile.pairs - pair
        size = TILE_ROWS if left >= TILE_ROWS else 4 if left >= 3 else 1  # one row may be padding
        real = min(size, left)
        end = min(stop, _last_key(stage, tile, pair + real - 1) + 1 - edge)
        if end > begin:
            queries = offset(floats(arrays.queries), pair)
            for at in range(first, end, LANES):
                _score(size, queries, offset(keys, at), stage.dim, offset(scores, at))
            # Each pass takes all rows, whose chains of dependent operations then overlap.
            for row in range(real):
                own = _position(stage, tile, pair + row)
                last = max(own, tile.seen_by_all)
                visible = last - edge, stage.window + last - own
                peak = _mask(stage, offset(scores, row * _KEY_STRIDE), first, end, visible)
                factors[row] = floats(arrays.peaks)[pair + row]
                floats(arrays.peaks)[pair + row] = max(factors[row], peak)
            peaks = load_some(floats(arrays.peaks + 4 * pair), real)
            store(factors, exp(load_some(factors, real) - peaks))
            for row in range(real):
                place, factor = pair + row, splat(factors[row])
                weights = offset(scores, row * _KEY_STRIDE)
                total = _exponentiate(weights, first, end, floats(arrays.peaks)[place])
                mass = offset(floats(arrays.masses), place * LANES)
                store(mass, fma(load(mass), factor, total))
                for at in range(place * stride, (place + 1) * stride, LANES):
                    store(offset(sums, at), load(offset(sums, at)) * factor)
            for at in range(0, stride, LANES):
                values = offset(floats(arrays.values), at * _BLOCK_KEYS)
                _mix(size, scores, values, begin, end, offset(sums, pair * stride + at), stride)
        pair += real


@inlined
def _finish(stage: Any, frame: Any, arrays: Any, tile: Any, kv_head: int) -> None:
    value_dim = stage.value_dim
    for pair in range(tile.pairs):
        token, head = divmod(tile.first_pair + pair, stage.group)
        output = floats(locate(frame, 0, stage.output, tile.first_token + token))
        output = offset(output, (kv_head * stage.group + head) * value_dim)
        sums = offset(floats(arrays.sums), pair * (value_dim + -value_dim % LANES))
        mass = splat(add_lanes(load(offset(floats(arrays.masses), pair * LANES))))
        for at in range(0, value_dim, LANES):
            store_some(offset(output, at), load(offset(sums, at)) / mass, value_dim - at)


@inlined
def _prefetch_row(row: Any, size: int) -> None:
    for at in range(0, size, 16):
        prefetch(offset(row, at))


@inlined
def _add_column(
    row: Any, dim: int, rows: int, columns: int, stride: int, place: int, end: int
) -> None:
    """Makes the row the column at `place`. Rows wait until they fill a square, or until `end`."""
    width = dim + -dim % LANES
    copy_padded(row, offset(floats(rows), place % SQUARE * width), dim)
    if place % SQUARE == SQUARE - 1 or place == end - 1:
        for at in range(0, dim, SQUARE):
            target = offset(floats(columns), at * stride + place - place % SQUARE)
            transpose(offset(floats(rows), at), width, target, stride)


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
def _mask(stage: Any, scores: Any, first: int, end: int, visible: Any) -> Any:
    """Scales a pair's scores, and hides the keys that it cannot see. `visible` is the place of the
    last one that it sees, and how many it sees at most. Returns the largest score."""
    last, count = visible
    hidden = peaks = splat(-np.inf)
    for at in range(first, end, LANES):
        score = load(offset(scores, at)) * splat(stage.scale)
        if stage.softcap:
            score = tanh(score / splat(stage.softcap)) * splat(stage.softcap)
        if at + LANES - 1 > last or last - at >= count:
            distance = splat(last - at) - lane_numbers()
            score = where_less(distance, splat(count), score, hidden)
            score = where_less(distance, splat(0), hidden, score)
        store(offset(scores, at), score)
        peaks = maximum(peaks, score)
    return max_lane(peaks)


@inlined
def _exponentiate(scores: Any, first: int, end: int, peak: float) -> Any:
    """Turns a pair's scores into weights, and returns their sum in each lane."""
    total = splat(0)
    for at in range(first, end, LANES):
        weight = exp(load(offset(scores, at)) - splat(peak))
        store(offset(scores, at), weight)
        total = total + weight
    return total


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
