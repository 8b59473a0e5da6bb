"""An attention kernel beside float64 attention that shares no code with any backend."""

from dataclasses import replace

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


def last_visible(segments, images):
    """`Feed.last_visible`, if each of the ranges of positions is an image in every segment."""
    positions = np.concatenate([np.arange(part.start, len(part.slots)) for part in segments])
    for image in images:
        positions[np.isin(positions, image)] = image[-1]
    return positions


def seeing(attention, ends):
    """The attention factory, for feeds whose tokens see up to those positions."""
    return lambda feed, *others: attention(replace(feed, last_visible=ends), *others)


def attention_error(
    backend, segments, shape, rule, dtype=torch.float32, has_sinks=False, size=1, images=()
):
    """`shape` is heads, key-value heads, dim and value dim, and `dtype` the pools' type. Keys and
    values are `size` times as large as usual, and queries and the error as much smaller."""
    heads, kv_heads, dim, value_dim = shape
    generator = torch.Generator().manual_seed(0)
    new = np.concatenate([part.slots[part.start :] for part in segments])
    query = torch.randn(heads, len(new), dim, generator=generator).transpose(0, 1) / size
    keys = torch.randn(POOL, kv_heads, dim, generator=generator) * size
    values = torch.randn(POOL, kv_heads, value_dim, generator=generator) * size
    sinks = 3 * torch.randn(heads, generator=generator) if has_sinks else None
    wide = query.double(), keys.double(), values.double()
    expected = _in_float64(segments, *wide, rule, sinks, images)
    # Reading a slot outside the contexts, or one before it is written, shows even if masked.
    pools = [nan_pool(tensor, dtype, backend.device) for tensor in (keys, values)]
    layer = Layer(*pools, heads, rule, sinks.to(backend.device) if has_sinks else None)
    cached = np.concatenate([part.slots for part in segments])
    _store(backend, layer, np.setdiff1d(cached, new), keys, values)
    inputs = [tensor.to(backend.device) for tensor in (query, keys[new], values[new])]
    ends = last_visible(segments, images) if images else None
    actual = attend(backend, seeing(backend.attention, ends), layer, segments, *inputs)
    assert (actual.dtype, actual.shape) == (torch.float32, expected.shape)
    return float((actual.cpu() - expected).abs().max()) / size


def assert_images_attend_both_ways(backend, window, tolerance, has_same_bits=True):
    """Two images side by side, one longer than any tile, and one of few tokens. A step may begin
    inside any of them."""
    images, rule = (range(20, 230), range(230, 262), range(270, 275)), AttentionRule(0.3, window)
    step = [segment(277, (0, 280)), segment(1, (0, 10), (300, 301)), segment(9, (310, 319))]
    assert attention_error(backend, step, (2, 1, 16, 16), rule, images=images) <= tolerance
    generator = torch.Generator().manual_seed(0)
    new = [torch.randn(280, n, 16, generator=generator).to(backend.device) for n in (2, 1, 1)]
    layer = Layer(*(nan_pool(x, torch.float32, backend.device) for x in new[1:]), 2, rule)

    def outputs(*ranges):
        segments = [Segment(np.arange(x.stop), x.start) for x in ranges]
        rows = np.concatenate(ranges)
        attention = seeing(backend.attention, last_visible(segments, images))
        return attend(backend, attention, layer, segments, *(x[rows] for x in new))

    if has_same_bits:
        whole = outputs(range(280))
        for ranges in ([range(190, 230), range(259, 276)], [range(226, 230)], [range(271, 275)]):
            assert outputs(*ranges).equal(whole[np.concatenate(ranges)])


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


def _in_float64(segments, query, keys, values, rule, sinks, images):
    group = query.shape[1] // keys.shape[1]
    outputs, counts = [], [part.new_count for part in segments]
    for part, queries in zip(segments, query.split(counts), strict=True):
        key, value = (pool[part.slots].repeat_interleave(group, 1) for pool in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries, key) * rule.scale
        if rule.softcap is not None:
            scores = (scores / rule.softcap).tanh() * rule.softcap
        positions = torch.arange(len(part.slots))
        distances = positions[part.start :, None] - positions
        is_visible = distances >= 0
        for image in images:
            is_inside = (positions >= image.start) & (positions < image.stop)
            is_visible |= is_inside[part.start :, None] & is_inside
        weights = scores.exp() * (is_visible & (distances < (rule.window or POOL)))
        totals = weights.sum(-1) + (0 if sinks is None else sinks.double().exp()[:, None])
        outputs.append(torch.einsum("hqk,khd->qhd", weights / totals[..., None], value))
    return torch.cat(outputs)
