"""LoRA. After a linear layer or an embedding, `shrink` or `look_up` gives each token that has an
adapter its low-rank values, and `expand` adds their product to the layer's output.

Tokens are taken one at a time, so none depends on its company. The next finds the factors in the
cache. Unlike the base's panels, these layouts need almost no padding at the usual ranks, and all
threads share the reading of them: with one stream, that is what an adapter costs.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from logprobe_workers.engine.kernels.adapter_tables import PackedAdapter, Sites, table_addresses
from logprobe_workers.engine.kernels.interface import Array, Changes, Factors
from logprobe_workers.engine.kernels.x86.compiling import inlined, thread_count, thread_rows
from logprobe_workers.engine.kernels.x86.functions import copy_row, load_some, store_some
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    add_lanes,
    fma,
    load,
    offset,
    pointer_like,
    prefetch,
    splat,
)
from logprobe_workers.engine.kernels.x86.stages import (
    Place,
    floats,
    locate,
    next_job,
    read_frame,
    reader,
    stage_kernel,
    table_of,
)

_SUMS = 4  # that run side by side; a rank is padded to a multiple of it
_JOB_TOKENS = 32
_JOB_COLUMNS = 256  # whose factors stay in the first-level cache at rank 16
_PREFETCH = 1024  # its distance, in floats
_LINE = 16  # floats
_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Layer(NamedTuple):
    """A layer's record in an adapter's table."""

    rank: int = 0
    down: int = 0  # [rank / _SUMS, depth / LANES, _SUMS, LANES]; an embedding's is [rows, rank]
    up: int = 0  # [width / LANES, rank, LANES]
    gains: int = 0
    rows: int = 0  # an embedding's own
    rows_type: int = 0  # among `_TYPES`


class Span(NamedTuple):
    """Some of a layer's outputs."""

    word: int  # of the layer's record
    projection: int  # its place in the stage
    first: int  # in the layer
    columns: int
    outputs: Place  # of the layer's first
    bias: int  # likewise, or 0


class ShrinkRecord(NamedTuple):
    inputs: Place
    depth: int
    words: int  # the address of each projection's
    projections: int


class LookupRecord(NamedTuple):
    word: int
    row: Place
    output: Place
    rows: int
    size: int


class ExpandRecord(NamedTuple):
    spans: int  # their address
    size: int


RECORD_WORDS = len(_Layer._fields)
_read_layer, _read_span = reader(_Layer), reader(Span)
_read_shrink, _read_lookup, _read_expand = map(reader, (ShrinkRecord, LookupRecord, ExpandRecord))


def spans_of(word: int, projection: int, width: int, outputs: Place, bias: int) -> Iterator[Span]:
    for first in range(0, width, _JOB_COLUMNS):
        yield Span(word, projection, first, min(_JOB_COLUMNS, width - first), outputs, bias)


def pack_adapter(changes: Changes, sites: Sites) -> PackedAdapter:
    """All `down` factors lie in one block, in the order of their use, and then all `up` factors.
    They then get huge pages, and each one's prefetches run on into the next."""
    paths = sorted(changes.factors, key=sites.word_of)
    pairs = [_laid_out(changes.factors[path], path in sites.embeddings) for path in paths]
    parts = [pair[side] for side in (0, 1) for pair in pairs]
    starts = [0, *accumulate(part.numel() + -part.numel() % LANES for part in parts)]
    kept = [block := torch.empty(starts[-1]), *changes.vectors.values()]
    for start, part in zip(starts, parts, strict=False):
        block[start : start + part.numel()].view(part.shape).copy_(part)

    def address(tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        kept.append(tensor.contiguous())
        return kept[-1].data_ptr()

    records: dict[str, _Layer] = {}
    for place, path in enumerate(paths):
        down, up = (block.data_ptr() + 4 * start for start in starts[place :: len(paths)][:2])
        rank, gains = pairs[place][1].shape[1], address(changes.factors[path].gains)
        records[path] = _Layer(rank, down, up, gains)
    for path, rows in changes.tables.items():
        record = records.get(path, _Layer())
        records[path] = record._replace(rows=address(rows), rows_type=_TYPES.index(rows.dtype))
    rank = max((record.rank for record in records.values()), default=0)
    return PackedAdapter(torch.from_numpy(sites.table(records, changes.vectors)), kept, rank)


def _laid_out(factors: Factors, is_embedding: bool) -> tuple[Tensor, Tensor]:
    (rank, depth), width = factors.down.shape, len(factors.up)
    up = pad(factors.up, (0, -rank % _SUMS, 0, -width % LANES)).unflatten(0, (-1, LANES)).mT
    if is_embedding:
        return pad(factors.down.T, (0, -rank % _SUMS)), up
    down = pad(factors.down, (0, -depth % LANES, 0, -rank % _SUMS))
    return down.unflatten(1, (-1, LANES)).unflatten(0, (-1, _SUMS)).transpose(1, 2), up


def step_arrays(adapters: Mapping[int, PackedAdapter], numbers: Array, most: int) -> list[Array]:
    """Each token's table, and room for the low-rank values of a stage's `most` projections."""
    rank = max((adapter.rank for adapter in adapters.values()), default=0)
    return [table_addresses(adapters, numbers), np.empty((most, len(numbers), rank), np.float32)]


@stage_kernel
def shrink(record: int, frame_at: int, counter: Any, _like: Any) -> None:
    """A job is a block of tokens, a projection, and a thread's share of its rank."""
    stage, frame, shares = _read_shrink(record, 0), read_frame(frame_at, 0), thread_count()
    vectors = -(-stage.depth // LANES)
    while True:
        job = next_job(counter, -(-frame.tokens // _JOB_TOKENS) * stage.projections * shares)
        if job < 0:
            return
        block, rest = divmod(job, stage.projections * shares)
        projection, share = divmod(rest, shares)
        for token in _tokens_of(frame, block):
            table = table_of(frame, token)
            if not table:
                continue
            layer = _read_layer(table + 8 * pointer_like(np.int64(0), stage.words)[projection], 0)
            inputs, groups = floats(locate(frame, 0, stage.inputs, token)), layer.rank // _SUMS
            for group in range(groups * share // shares, groups * (share + 1) // shares):
                weights = offset(floats(layer.down), group * vectors * _SUMS * LANES)
                sums = _zeros()
                for at in range(0, stage.depth, LANES):
                    x = load_some(offset(inputs, at), stage.depth - at)
                    sums = _add_products((x, x, x, x), offset(weights, at * _SUMS), sums)
                results = offset(_low_rank(frame, projection, token), group * _SUMS)
                results[0], results[1] = add_lanes(sums[0]), add_lanes(sums[1])
                results[2], results[3] = add_lanes(sums[2]), add_lanes(sums[3])


@stage_kernel
def look_up(record: int, frame_at: int, _counter: Any, _like: Any) -> None:
    stage, frame = _read_lookup(record, 0), read_frame(frame_at, 0)
    for token in thread_rows(frame.tokens):
        table = table_of(frame, token)
        if not table:
            continue
        layer = _read_layer(table + 8 * stage.word, 0)
        index = floats(locate(frame, 0, stage.row, token))[0]
        row = int(min(index, stage.rows - 1)) if index > 0 else 0
        down = offset(floats(layer.down), row * layer.rank)
        copy_row(down, _low_rank(frame, 0, token), layer.rank)
        output, first = floats(locate(frame, 0, stage.output, token)), row * stage.size
        if layer.rows_type == 1:
            copy_row(offset(pointer_like(np.uint16(0), layer.rows), first), output, stage.size)
        elif layer.rows_type == 2:
            copy_row(offset(pointer_like(np.int16(0), layer.rows), first), output, stage.size)
        elif layer.rows:
            copy_row(offset(floats(layer.rows), first), output, stage.size)


@stage_kernel
def expand(record: int, frame_at: int, counter: Any, _like: Any) -> None:
    """A job is a block of tokens and a span."""
    stage, frame = _read_expand(record, 0), read_frame(frame_at, 0)
    while True:
        job = next_job(counter, -(-frame.tokens // _JOB_TOKENS) * stage.size)
        if job < 0:
            return
        span = _read_span(stage.spans, job % stage.size)
        for token in _tokens_of(frame, job // stage.size):
            table = table_of(frame, token)
            if not table:
                continue
            layer = _read_layer(table + 8 * span.word, 0)
            if layer.rank:
                outputs = floats(locate(frame, 0, span.outputs, token))
                _expand_span(span, layer, _low_rank(frame, span.projection, token), outputs)


@inlined
def _expand_span(span: Any, layer: Any, low: Any, outputs: Any) -> None:
    end = span.first + span.columns
    for column in range(span.first, end, LANES):
        weights, sums = offset(floats(layer.up), column * layer.rank), _zeros()
        for k in range(0, layer.rank, _SUMS):
            values = splat(low[k]), splat(low[k + 1]), splat(low[k + 2]), splat(low[k + 3])
            sums = _add_products(values, offset(weights, k * LANES), sums)
        target, count = offset(outputs, column), end - column
        total = load_some(target, count) + ((sums[0] + sums[1]) + (sums[2] + sums[3]))
        if layer.gains:
            bias = load_some(offset(floats(span.bias), column), count) if span.bias else splat(0)
            total = fma(total - bias, load_some(offset(floats(layer.gains), column), count), bias)
        store_some(target, total, count)


@inlined
def _zeros() -> Any:
    return splat(0), splat(0), splat(0), splat(0)


@inlined
def _add_products(values: Any, weights: Any, sums: Any) -> Any:
    """Adds to each of the sums its value times its vector of the weights."""
    for line in range(0, _SUMS * LANES, _LINE):
        prefetch(offset(weights, _PREFETCH + line))
    return (
        fma(values[0], load(weights), sums[0]),
        fma(values[1], load(offset(weights, LANES)), sums[1]),
        fma(values[2], load(offset(weights, 2 * LANES)), sums[2]),
        fma(values[3], load(offset(weights, 3 * LANES)), sums[3]),
    )


@inlined
def _tokens_of(frame: Any, block: int) -> range:
    return range(block * _JOB_TOKENS, min((block + 1) * _JOB_TOKENS, frame.tokens))


@inlined
def _low_rank(frame: Any, projection: int, token: int) -> Any:
    return offset(floats(frame.low_rank), (projection * frame.tokens + token) * frame.rank)
