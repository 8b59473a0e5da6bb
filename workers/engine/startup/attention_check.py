"""The check that an attention kernel must pass at start-up. The model's own comparison is too
short to cross a tile or a window."""

from dataclasses import replace

import numpy as np
import torch

from workers.engine.kernels.reference.attention import AttentionRule, ReferenceAttention
from workers.engine.runners.packed import AttentionFactory, Layer
from workers.engine.runners.runner import UnsupportedModelError
from workers.engine.scheduling.step import Segment

# The largest error of an output, where values have a spread of 1.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@torch.inference_mode()
def check_attention(attention: AttentionFactory, layers: list[Layer]) -> None:
    """Run prompts and decoding for each kind of layer, which also compiles their variants."""
    kinds = {(x.heads, x.keys.shape[1:], x.values.shape[1:], x.rule): x for x in layers}
    slots = np.random.default_rng(0).permutation(300)
    branch = np.concatenate([slots[:70], slots[200:203]])
    prompts = [Segment(slots[:200], slots[:200], 50), Segment(branch, branch, 70)]
    decoding = [Segment(path, path, len(path) - 1) for path in (slots[:200], branch, slots[:1])]
    for layer in kinds.values():
        rule = replace(layer.rule, window=layer.rule.window and min(layer.rule.window, 90))
        for segments in (prompts, decoding):
            error = _error(attention, layer, rule, segments, len(slots))
            if not error <= _TOLERANCE[layer.keys.dtype]:
                raise UnsupportedModelError(f"it differs from PyTorch's attention by {error:.2g}")


def _error(
    attention: AttentionFactory,
    layer: Layer,
    rule: AttentionRule,
    segments: list[Segment],
    pool: int,
) -> float:
    generator, device = torch.Generator().manual_seed(0), layer.keys.device
    tokens, dim = sum(segment.new_count for segment in segments), layer.keys.shape[2]
    queries = torch.randn(tokens, layer.heads, dim, generator=generator) / (rule.scale * dim**0.5)
    keys = torch.randn(pool, *layer.keys.shape[1:], generator=generator)
    values = torch.randn(pool, *layer.values.shape[1:], generator=generator)
    queries, keys, values = (tensor.to(layer.keys) for tensor in (queries, keys, values))
    actual = attention(segments, device)(queries, keys, values, rule)
    expected = ReferenceAttention(segments, device)(
        queries.float(), keys.float(), values.float(), rule
    )
    return float((actual - expected).abs().max())
