"""The stages that carry a state from token to token. A thread takes some of the state's columns
through all of a step's tokens, so a token may load what an earlier one saved."""

from typing import Any, NamedTuple

from logprobe_workers.engine.kernels.x86.compiling import inlined, thread_rows
from logprobe_workers.engine.kernels.x86.functions import copy_row, load_some, store_some
from logprobe_workers.engine.kernels.x86.simd import LANES, fma, load, offset, splat, store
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

_HISTORY_CHANNELS = 256  # at a time


class HistoryRecord(NamedTuple):
    pool: int  # its number; [states, length - 1, channels]
    inputs: Place
    outputs: Place
    length: int
    channels: int


class ScanRecord(NamedTuple):
    pool: int  # its number; [states, heads, keys, values]
    query: Place
    key: Place
    value: Place
    decay: Place
    beta: Place
    outputs: Place
    is_delta_rule: int
    heads: int
    keys: int
    values: int
    heads_in_group: int
    decay_head_stride: int
    decay_key_stride: int
    decay_value_stride: int


_read_history, _read_scan = reader(HistoryRecord), reader(ScanRecord)


@stage_kernel
def history(record: int, frame_at: int, _counter: Any, _like: Any) -> None:
    stage, frame = _read_history(record, 0), read_frame(frame_at, 0)
    channels, kept, moves = stage.channels, stage.length - 1, integers(frame.states)
    for part in thread_rows(-(-channels // _HISTORY_CHANNELS)):
        first = part * _HISTORY_CHANNELS
        size = min(_HISTORY_CHANNELS, channels - first)
        before = pool = offset(floats(integers(frame.pools)[stage.pool]), first)
        for token in range(frame.tokens):
            source, target = moves[token], moves[frame.tokens + token]
            before = offset(pool, source * kept * channels) if source >= 0 else before
            output = offset(floats(locate(frame, 0, stage.outputs, token)), first)
            _copy_rows(before, output, kept, channels, size)
            new = offset(floats(locate(frame, 0, stage.inputs, token)), first)
            copy_row(new, offset(output, kept * channels), size)
            before = offset(output, channels)
            if target >= 0:
                _copy_rows(before, offset(pool, target * kept * channels), kept, channels, size)


@inlined
def _copy_rows(source: Any, target: Any, rows: int, stride: int, size: int) -> None:
    for row in range(rows):
        copy_row(offset(source, row * stride), offset(target, row * stride), size)


@stage_kernel
def scan(record: int, frame_at: int, _counter: Any, _like: Any) -> None:
    stage, frame = _read_scan(record, 0), read_frame(frame_at, 0)
    state, moves = floats(own_scratch(frame)), integers(frame.states)  # [keys, LANES]
    keys, values, vectors = stage.keys, stage.values, -(-stage.values // LANES)
    for job in thread_rows(stage.heads * vectors):
        head, first = job // vectors, job % vectors * LANES
        size, state_size = values - first, stage.heads * keys * values
        pool = offset(floats(integers(frame.pools)[stage.pool]), head * keys * values + first)
        for token in range(frame.tokens):
            source, target = moves[token], moves[frame.tokens + token]
            for key in range(keys if source >= 0 else 0):
                saved = offset(pool, source * state_size + key * values)
                store(offset(state, key * LANES), load_some(saved, size))
            output = offset(floats(locate(frame, 0, stage.outputs, token)), head * values + first)
            store_some(output, _advance(stage, frame, token, head, first, state), size)
            for key in range(keys if target >= 0 else 0):
                saved = offset(pool, target * state_size + key * values)
                store_some(saved, load(offset(state, key * LANES)), size)


@inlined
def _advance(stage: Any, frame: Any, token: int, head: int, first: int, state: Any) -> Any:
    """Takes the token into the head's columns from `first` on, and returns their output."""
    shared, size = head // stage.heads_in_group * stage.keys, stage.values - first
    query = offset(floats(locate(frame, 0, stage.query, token)), shared)
    key = offset(floats(locate(frame, 0, stage.key, token)), shared)
    value = offset(floats(locate(frame, 0, stage.value, token)), head * stage.values + first)
    decay = floats(locate(frame, 0, stage.decay, token))
    decay = offset(decay, head * stage.decay_head_stride + first * stage.decay_value_stride)
    update = load_some(value, size)
    # Even and odd rows have sums of their own, so that an addition need not wait for the last.
    if stage.is_delta_rule:
        total = other = splat(0)
        for row in range(stage.keys):
            decayed = _decayed(stage, state, decay, row, size)
            total, other = other, fma(splat(key[row]), decayed, total)
        beta = floats(locate(frame, 0, stage.beta, token))[head]
        update = (update - (total + other)) * splat(beta)
    total = other = splat(0)
    for row in range(stage.keys):
        new = fma(splat(key[row]), update, _decayed(stage, state, decay, row, size))
        store(offset(state, row * LANES), new)
        total, other = other, fma(splat(query[row]), new, total)
    return total + other


@inlined
def _decayed(stage: Any, state: Any, decay: Any, row: int, size: int) -> Any:
    decay = offset(decay, row * stage.decay_key_stride)
    factor = load_some(decay, size) if stage.decay_value_stride else splat(decay[0])
    return load(offset(state, row * LANES)) * factor
