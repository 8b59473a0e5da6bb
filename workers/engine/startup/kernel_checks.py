"""The checks that a kernel must pass at start-up. The comparison with eager transformers is too
short to cross a tile or a window, and samples nothing."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import Feed, Segment
from logprobe_workers.engine.kernels.interface import AttentionFactory, Backend, Layer
from logprobe_workers.engine.kernels.reference.attention import ReferenceAttention
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.startup.random_inputs import normal

# The largest error of an output, where values have a spread of 1, by the type of the pools.
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_LENGTH = 290  # crosses a span of the CUDA kernel
# Steps that compute parts of one sequence again, as each segment's first and last position + 1:
# chunks beside a lone token, a few tokens, and a few more, whose keys are split in another way.
_STEPS = (
    [(37, 75), (141, 144), (200, 201), (250, 275)],
    [(0, 1), (70, 71), (255, 257), (289, 290)],
    [(position, position + 1) for position in range(8, _LENGTH, 35)],
)


def check_attention(backend: Backend, runner: PackedRunner) -> None:
    """For each kind of layer, compares a prefill with PyTorch's, and demands its very bits from
    other chunks and from decoding. That also compiles the kernel's variants."""
    for layer in {_kind_of(layer): layer for layer in runner.layers}.values():
        rule = replace(layer.rule, window=layer.rule.window and min(layer.rule.window, 90))
        _check_layer(backend, replace(layer, rule=rule))


def attend(
    backend: Backend,
    attention: AttentionFactory,
    layer: Layer,
    segments: list[Segment],
    *new: Tensor,
) -> Tensor:
    """Calls attention once, on the segments' new queries, keys and values."""
    feed = Feed.of(segments, np.zeros(len(new[0]), np.int64))
    longest, upload = max(len(segment.slots) for segment in segments), backend.transfer.upload
    table = SlotTable(len(layer.keys), len(segments), longest, backend.device)
    table.catch_up(feed, upload)
    table.note(feed)
    prepared = attention(feed, table, [layer], None)
    inputs = upload([feed.tokens, feed.token_rows, feed.positions, feed.slots, *prepared.arrays])
    table.append(*inputs[:4])
    return prepared(layer, new[0], new[1], new[2], inputs[3:])


def _kind_of(layer: Layer) -> Hashable:
    shapes = layer.heads, layer.keys.shape[1:], layer.values.shape[1:]
    return shapes, replace(layer.rule, scale=1), layer.sinks is None


def _check_layer(backend: Backend, layer: Layer) -> None:
    slots, dim = np.random.default_rng(0).permutation(_LENGTH), layer.keys.shape[2]
    query = normal(_LENGTH, layer.heads, dim) / (layer.rule.scale * dim**0.5)
    key = normal(_LENGTH + 1, *layer.keys.shape[1:])[1:]
    value = normal(_LENGTH + 2, *layer.values.shape[1:])[2:]
    new = [tensor.to(backend.device) for tensor in (query, key, value)]

    def with_pools(dtype: torch.dtype) -> Layer:
        keys, values = (torch.zeros_like(tensor, dtype=dtype) for tensor in new[1:])
        return replace(layer, keys=keys, values=values)

    prefill, ours = [Segment(slots, 0)], with_pools(layer.keys.dtype)
    whole = attend(backend, backend.attention, ours, prefill, *new)
    expected = attend(backend, ReferenceAttention, with_pools(torch.float32), prefill, *new)
    if not (error := float((whole - expected).abs().max())) <= _TOLERANCE[layer.keys.dtype]:
        raise UnsupportedModelError(f"it differs from PyTorch's attention by {error:.2g}")
    for step in _STEPS:
        segments = [Segment(slots[:end], start) for start, end in step]
        *parts, before = (torch.cat([x[start:end] for start, end in step]) for x in (*new, whole))
        if not attend(backend, backend.attention, ours, segments, *parts).equal(before):
            raise UnsupportedModelError("a token's result depends on the step that computes it")
