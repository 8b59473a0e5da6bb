"""An attention kernel beside float64 attention that shares no code with any backend."""

import numpy as np
import torch

from logprobe_workers.engine.batch import Segment
from logprobe_workers.engine.kernels.interface import Layer
from logprobe_workers.engine.startup.kernel_checks import attend

POOL = 400
SLOTS = np.random.default_rng(0).permutation(POOL)


def segment(new, *parts):
    slots = np.concatenate([SLOTS[start:end] for start, end in parts])
    return Segment(slots, len(slots) - new)


def attention_error(backend, segments, shape, rule, dtype=torch.float32, has_sinks=False):
    """`shape` is heads, key-value heads, dim and value dim."""
    heads, kv_heads, dim, value_dim = shape
    generator = torch.Generator().manual_seed(0)
    new = np.concatenate([part.slots[part.start :] for part in segments])
    query = torch.randn(heads, len(new), dim, generator=generator).to(dtype).transpose(0, 1)
    keys = torch.randn(POOL, kv_heads, dim, generator=generator).to(dtype)
    values = torch.randn(POOL, kv_heads, value_dim, generator=generator).to(dtype)
    sinks = 3 * torch.randn(heads, generator=generator) if has_sinks else None
    expected = _in_float64(segments, query.double(), keys.double(), values.double(), rule, sinks)
    inputs = [tensor.to(backend.device) for tensor in (query, keys[new], values[new])]
    # Reading a slot outside the contexts, or one before it is written, shows even if masked.
    unset = np.union1d(new, np.setdiff1d(SLOTS, np.concatenate([part.slots for part in segments])))
    keys[unset] = values[unset] = torch.nan
    sinks = sinks.to(backend.device) if has_sinks else None
    layer = Layer(keys.to(backend.device), values.to(backend.device), heads, rule, sinks)
    actual = attend(backend, backend.attention, layer, segments, *inputs)
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    return float((actual.cpu() - expected).abs().max())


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
