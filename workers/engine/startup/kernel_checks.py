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
from logprobe_workers.engine.runners.runner import Runner, UnsupportedModelError

# The largest error of an output, where values have a spread of 1.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_POOL = 300


def check_attention(backend: Backend, runner: PackedRunner) -> None:
    """Checks prefill and decode for each kind of layer, which also compiles their variants."""
    kinds = {_kind_of(layer): layer for layer in runner.layers}
    slots = np.random.default_rng(0).permutation(_POOL)
    branch = np.concatenate([slots[:70], slots[200:203]])
    prompts = [Segment(slots[:200], 50), Segment(branch, 70)]
    decoding = [Segment(path, len(path) - 1) for path in (slots[:200], branch, slots[250:251])]
    # Few sequences have their keys split in one way, and a few more in another.
    more = [Segment(np.append(slots[: 15 * row], slots[260 + row]), 15 * row) for row in range(12)]
    for layer in kinds.values():
        rule = replace(layer.rule, window=layer.rule.window and min(layer.rule.window, 90))
        for segments in (prompts, decoding, more):
            error = _attention_error(backend, replace(layer, rule=rule), segments)
            if not error <= _TOLERANCE[layer.keys.dtype]:
                raise UnsupportedModelError(f"it differs from PyTorch's attention by {error:.2g}")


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


def check_linear(backend: Backend, runner: Runner) -> None:
    """Checks the native linear layer before it replaces the model's."""
    from logprobe_workers.engine.kernels.x86.linear import NativeLinear

    weight, inputs = _normal(101, 512).bfloat16().float(), _normal(127, 512) / 8
    if not torch.allclose(NativeLinear(weight, None)(inputs), inputs @ weight.T, 0, 1e-4):
        raise UnsupportedModelError("its products differ from PyTorch's")


def _kind_of(layer: Layer) -> Hashable:
    shapes = layer.heads, layer.keys.shape[1:], layer.values.shape[1:]
    return shapes, replace(layer.rule, scale=1), layer.sinks is None


def _attention_error(backend: Backend, layer: Layer, segments: list[Segment]) -> float:
    tokens, dim = sum(segment.new_count for segment in segments), layer.keys.shape[2]
    query = _normal(tokens, layer.heads, dim) / (layer.rule.scale * dim**0.5)
    keys = _normal(_POOL + tokens, *layer.keys.shape[1:])
    values = _normal(_POOL + tokens + 1, *layer.values.shape[1:])[1:].flip(0)
    query, keys, values = (tensor.to(layer.keys) for tensor in (query, keys, values))

    def result(attention: AttentionFactory, dtype: torch.dtype) -> Tensor:
        fresh = replace(layer, keys=keys.to(dtype, copy=True), values=values.to(dtype, copy=True))
        new = query, keys[_POOL:], values[_POOL:]
        return attend(backend, attention, fresh, segments, *(tensor.to(dtype) for tensor in new))

    difference = result(backend.attention, query.dtype) - result(ReferenceAttention, torch.float32)
    return float(difference.abs().max())


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
