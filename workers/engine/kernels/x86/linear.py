"""The stages that read a matrix: linear layers, with or without experts, and embeddings."""

from typing import Any, NamedTuple

import numpy as np

from logprobe_workers.engine.kernels.x86.compiling import (
    inlined,
    thread_count,
    thread_id,
    thread_rows,
)
from logprobe_workers.engine.kernels.x86.panels import (
    BLOCK_ROWS,
    Panels,
    gather_block,
    multiply_block,
    padded_depth,
)
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    lane,
    load_pair,
    offset,
    pointer_like,
)
from logprobe_workers.engine.kernels.x86.stages import (
    Place,
    floats,
    integers,
    locate,
    next_job,
    own_scratch,
    read_frame,
    reader,
    stage_kernel,
)

_CHUNKS_PER_THREAD = 4
_JOBS_PER_THREAD = 32


class LinearRecord(NamedTuple):
    inputs: Place
    rows: int  # of a token
    row_stride: int  # in bytes
    outputs: Place
    choices: Place
    groups: int  # 0 without choices
    group_bytes: int
    matrix: Panels
    block_bytes: int


class LookupRecord(NamedTuple):
    row: Place
    output: Place
    matrix: Panels


_read_linear, _read_lookup = reader(LinearRecord), reader(LookupRecord)


def scratch_bytes(record: LinearRecord) -> tuple[int, int]:
    """How much scratch memory a thread needs: in any step, and for each of its tokens."""
    return record.block_bytes + 8 * (2 * BLOCK_ROWS + record.groups + 3), 8 * record.rows


@stage_kernel
def linear(record: int, frame: int, counter: Any, like: Any) -> None:
    multiply_rows(record, frame, counter, like, _gather, multiply_block)


@inlined
def _gather(sources: Any, count: int, matrix: Any, like: Any, block: int) -> None:
    gather_block(sources, count, matrix.depth, like, block)


@inlined
def multiply_rows(
    record: int, frame_at: int, counter: Any, like: Any, gather: Any, multiply: Any
) -> None:
    """A job is a block of one group's rows, and a chunk of its panels. `gather` and `multiply` have
    the signatures of `_gather` and `multiply_block`, and are handed `like`."""
    stage, frame = _read_linear(record, 0), read_frame(frame_at, 0)
    block, groups = own_scratch(frame), max(stage.groups, 1)
    sources = integers(block + stage.block_bytes)
    targets, starts = offset(sources, BLOCK_ROWS), offset(sources, 2 * BLOCK_ROWS)
    order = offset(starts, groups + 2)
    _sort_by_group(stage, frame, starts, order)
    blocks, panels = 0, -(-stage.matrix.width // LANES)
    for group in range(groups):
        blocks += -(-(starts[group + 1] - starts[group]) // BLOCK_ROWS)
    chunks = min(_CHUNKS_PER_THREAD, -(-_JOBS_PER_THREAD // max(blocks, 1))) * thread_count()
    chunks, group, first, count, reached = min(chunks, panels), 0, 0, 0, -1
    while True:
        job = next_job(counter, blocks * chunks)
        if job < 0:
            return
        if reached > job // chunks:  # it is in an earlier thread's share
            group, first, count, reached = 0, 0, 0, -1
        is_new_block = reached < job // chunks
        while reached < job // chunks:
            first, reached = first + count, reached + 1
            while first == starts[group + 1]:
                group += 1
            count = min(BLOCK_ROWS, starts[group + 1] - first)
        weights, bias, width, depth = stage.matrix
        matrix = Panels(
            weights + group * stage.group_bytes, bias and bias + 4 * group * width, width, depth
        )
        if is_new_block:
            for place in range(count):
                token, row = divmod(order[first + place], stage.rows)
                sources[place] = locate(frame, 0, stage.inputs, token) + row * stage.row_stride
                targets[place] = (
                    locate(frame, 0, stage.outputs, token) + 4 * row * stage.matrix.width
                )
            gather(sources, count, matrix, like, block)
        chunk = job % chunks
        span = chunk * panels // chunks, (chunk + 1) * panels // chunks
        adds = np.bool_(False)  # for a literal, numba would compile `multiply` once more
        multiply(block, count, matrix, like, span, targets, adds)


@inlined
def _sort_by_group(stage: Any, frame: Any, starts: Any, order: Any) -> None:
    """A counting sort of the step's rows, which each thread does for itself. Afterwards a group's
    rows are order[starts[group] : starts[group + 1]]. A row without a group gets its zeros here."""
    total, groups = frame.tokens * stage.rows, max(stage.groups, 1)
    for group in range(groups + 2):
        starts[group] = 0
    for entry in range(total):
        group = _group_of(stage, frame, entry)
        if group >= 0:
            starts[group + 2] += 1
        elif thread_id() == 0:
            token, row = divmod(entry, stage.rows)
            for column in range(row * stage.matrix.width, (row + 1) * stage.matrix.width):
                floats(locate(frame, 0, stage.outputs, token))[column] = 0
    for group in range(groups):
        starts[group + 2] += starts[group + 1]
    for entry in range(total):
        group = _group_of(stage, frame, entry)
        if group >= 0:
            order[starts[group + 1]] = entry
            starts[group + 1] += 1


@inlined
def _group_of(stage: Any, frame: Any, entry: int) -> int:
    if not stage.groups:
        return 0
    token, row = divmod(entry, stage.rows)
    choice = floats(locate(frame, 0, stage.choices, token))[row]
    return int(choice) if 0 <= choice < stage.groups else -1


@stage_kernel
def lookup(record: int, frame_at: int, _counter: Any, like: Any) -> None:
    stage, frame = _read_lookup(record, 0), read_frame(frame_at, 0)
    depth = stage.matrix.depth
    for token in thread_rows(frame.tokens):
        panel, column = divmod(named_row(stage, frame, token), LANES)
        weights = offset(
            pointer_like(like, stage.matrix.weights), panel * padded_depth(depth) * LANES
        )
        output = floats(locate(frame, 0, stage.output, token))
        for k in range(0, depth, 2):
            even, odd = load_pair(offset(weights, k * LANES))
            output[min(k + 1, depth - 1)] = lane(odd, column)
            output[k] = lane(even, column)


@inlined
def named_row(stage: Any, frame: Any, token: int) -> int:
    """The row of the matrix that a token looks up."""
    index = floats(locate(frame, 0, stage.row, token))[0]
    return int(min(index, stage.matrix.width - 1)) if index > 0 else 0
