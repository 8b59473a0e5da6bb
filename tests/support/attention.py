"""An attention kernel beside float64 attention that shares no code with any backend."""

import numpy as np
import torch

from logprobe_workers.engine.batch import Segment
from logprobe_workers.engine.kernels.interface import Layer
from logprobe_workers.engine.kernels.program import AttentionRule
from logprobe_workers.engine.startup.kernel_checks import attend

POOL = 400
SLOTS = np.random.default_rng(0).permutation(POOL)


def segment(new, *parts):
    slots = np.concatenate([SLOTS[start:end] for start, end in parts])
    return Segment(slots, len(slots) - new)


def attention_error(backend, segments, shape, rule, dtype=torch.float32, has_sinks=False, size=1):
    """`shape` is heads, key-value heads, dim and value dim, and `dtype` the pools' type. Keys and
    values are `size` times as large as usual, and queries and the error as much smaller."""
    heads, kv_heads, dim, value_dim = shape
    generator = torch.Generator().manual_seed(0)
    new = np.concatenate([part.slots[part.start :] for part in segments])
    query = torch.randn(heads, len(new), dim, generator=generator).transpose(0, 1) / size
    keys = torch.randn(POOL, kv_heads, dim, generator=generator) * size
    values = torch.randn(POOL, kv_heads, value_dim, generator=generator) * size
    sinks = 3 * torch.randn(heads, generator=generator) if has_sinks else None
    expected = _in_float64(segments, query.double(), keys.double(), values.double(), rule, sinks)
    # Reading a slot outside the contexts, or one before it is written, shows even if masked.
    pools = [nan_pool(tensor, dtype, backend.device) for tensor in (keys, values)]
    layer = Layer(*pools, heads, rule, sinks.to(backend.device) if has_sinks else None)
    cached = np.concatenate([part.slots for part in segments])
    _store(backend, layer, np.setdiff1d(cached, new), keys, values)
    inputs = [tensor.to(backend.device) for tensor in (query, keys[new], values[new])]
    actual = attend(backend, backend.attention, layer, segments, *inputs)
    assert (actual.dtype, actual.shape) == (torch.float32, expected.shape)
    return float((actual.cpu() - expected).abs().max()) / size


def nan_pool(like, dtype, device):
    """With all bits set, it holds NaN in any format."""
    return (
        torch.full_like(like, 0, dtype=dtype, device=device)
        .view(torch.uint8)
        .fill_(255)
        .view(dtype)
    )


def _store(backend, layer, slots, keys, values):
    """Has the backend write them, since the pools' format is its own."""
    if len(slots):
        key, value = keys[slots].to(backend.device), values[slots].to(backend.device)
        writer = Layer(layer.keys, layer.values, key.shape[1], AttentionRule(0, window=1))
        attend(backend, backend.attention, writer, [Segment(slots, 0)], key, key, value)


def _in_float64(segments, query, keys, values, rule, sinks):
    group = query.shape[1] // keys.shape[1]
    outputs, counts = [], [part.new_count for part in segments]
    for part, queries in zip(segments, query.split(counts), strict=True):
        key, value = (pool[part.slots].repeat_interleave(group, 1) for pool in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries, key) * rule.scale
        if rule.softcap is not None:
            scores = (scores / rule.softcap).tanh() * rule.softcap
        positions = torch.arange(len(part.slots))
        distances = positions[part.start :, None] - positions
        weights = scores.exp() * ((distances >= 0) & (distances < (rule.window or POOL)))
        totals = weights.sum(-1) + (0 if sinks is None else sinks.double().exp()[:, None])
        outputs.append(torch.einsum("hqk,khd->qhd", weights / totals[..., None], value))
    return torch.cat(outputs)
