"""The decoder layer of Llama, Mistral and Qwen2, in one call before attention and one after.

When few tokens are decoded, much of a step's time goes into calling operations. The mathematics is
unchanged, and the start-up comparison checks it like any other path.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from logprobe_workers.engine.kernels.x86.compiling import inlined, parallel, spread
from logprobe_workers.engine.kernels.x86.functions import exp, total
from logprobe_workers.engine.kernels.x86.linear import NativeColumns, lay_out, multiply
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    address,
    ahead,
    fma,
    if_less,
    load,
    splat,
    store,
)

_FAMILIES = [
    f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2")
]


class FusedLlamaLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._attend = ALL_ATTENTION_FUNCTIONS[attention.config._attn_implementation]
        self._dim = attention.head_dim
        inward = attention.q_proj, attention.k_proj, attention.v_proj
        self._heads = [projection.out_features // self._dim for projection in inward]
        self._projections: list[nn.Module] = []
        self._before = (
            *_norm(layer.input_layernorm),
            *self._join(attention, "q_proj", "k_proj", "v_proj"),
        )
        self._after = (
            self._join(attention, "o_proj")[0],
            *_norm(layer.post_attention_layernorm),
            *self._join(mlp, "gate_proj", "up_proj"),
            self._join(mlp, "down_proj")[0],
        )
        # The layer's own code stays, on the same weights, for passes that hook a projection.
        self._modules.update(layer._modules)
        self._unfused = layer.forward

    def _join(self, parent: nn.Module, *names: str) -> tuple[Any, Any]:
        layers, first = [getattr(parent, name) for name in names], 0
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        panels, biases = lay_out(torch.cat([layer.weight for layer in layers]), bias)
        for name, layer in zip(names, layers, strict=True):
            self._projections.append(NativeColumns(panels, biases, first, layer.out_features))
            setattr(parent, name, self._projections[-1])
            first += layer.out_features
        return panels, biases

    def forward(
        self,
        hidden: Tensor,  # [1, tokens, hidden]
        attention_mask: Tensor | None,
        position_embeddings: tuple[Tensor, Tensor],
        **others: Any,
    ) -> Tensor:
        if any(projection._forward_hooks for projection in self._projections):
            unfused: Tensor = self._unfused(
                hidden, attention_mask, position_embeddings=position_embeddings, **others
            )
            return unfused
        threads, rows = torch.get_num_threads(), np.ascontiguousarray(hidden.numpy()[0])
        cos, sin = (np.ascontiguousarray(angles.numpy()[0]) for angles in position_embeddings)
        queried, turned = self._heads[0], self._heads[0] + self._heads[1]
        heads = np.empty((len(rows), sum(self._heads), self._dim), np.float32)
        _before_attention(rows, *self._before, cos, sin, turned, heads, threads)
        by_head = heads.transpose(1, 0, 2)[None]
        parts = by_head[:, :queried], by_head[:, queried:turned], by_head[:, turned:]
        mixed, _ = self._attend(self, *map(torch.from_numpy, parts), attention_mask, **others)
        outputs = np.empty_like(rows)
        _after_attention(rows, mixed.numpy().reshape(len(rows), -1), *self._after, outputs, threads)
        return torch.from_numpy(outputs[None])


def fuse_llama_layers(model: Any) -> None:
    if type(model).__module__ in _FAMILIES and model.config.hidden_act == "silu":
        layers = model.base_model.layers
        for place, layer in enumerate(layers):
            if _suits(layer.self_attn, layer.mlp):
                layers[place] = FusedLlamaLayer(layer)


def _suits(attention: Any, mlp: Any) -> bool:
    """The kernels take whole vectors, and begin two of the sums at the residual, not at a bias."""
    heads = attention.q_proj.out_features + 2 * attention.k_proj.out_features
    has_bias = attention.o_proj.bias is not None or mlp.down_proj.bias is not None
    return not has_bias and all(size % LANES == 0 for size in (heads, *mlp.up_proj.weight.shape))


def _norm(norm: Any) -> tuple[Any, float]:
    return norm.weight.detach().numpy().copy(), float(norm.variance_epsilon)


@parallel
def _before_attention(
    rows: Any,
    gain: Any,
    epsilon: float,
    panels: Any,
    biases: Any,
    cos: Any,  # [tokens, dim]
    sin: Any,
    turned: int,  # the heads that RoPE applies to
    heads: Any,  # [tokens, query, key and value heads, dim]
    threads: int,
) -> None:
    flat = heads.reshape(len(rows), biases.shape[1])
    multiply(_normalised(rows, gain, epsilon), panels, biases, flat, threads)
    for token in prange(len(heads)):
        _rotate(heads[token, :turned], cos[token], sin[token])


@parallel
def _after_attention(
    rows: Any,
    mixed: Any,
    outward: Any,
    gain: Any,
    epsilon: float,
    widening: Any,
    biases: Any,
    narrowing: Any,
    outputs: Any,
    threads: int,
) -> None:
    multiply(mixed, outward, rows, outputs, threads)
    both = np.empty((len(rows), biases.shape[1]), np.float32)
    multiply(_normalised(outputs, gain, epsilon), widening, biases, both, threads)
    gated = np.empty((len(rows), biases.shape[1] // 2), np.float32)
    for row in prange(len(both)):
        _gate_row(address(both[row]), gated.shape[1], address(gated[row]))
    multiply(gated, narrowing, outputs, outputs, threads)


@spread
def _normalised(rows: Any, gain: Any, epsilon: float) -> Any:
    outputs = np.empty(rows.shape, np.float32)
    for row in prange(len(rows)):
        _normalise_row(address(rows[row]), address(gain), len(gain), epsilon, address(outputs[row]))
    return outputs


@inlined
def _normalise_row(row: Any, gain: Any, width: int, epsilon: float, output: Any) -> None:
    squares = splat(0)
    for at in range(0, width, LANES):
        squares = fma(load(ahead(row, at)), load(ahead(row, at)), squares)
    factor = splat(1 / np.sqrt(total(squares) / width + epsilon))
    for at in range(0, width, LANES):
        store(ahead(output, at), load(ahead(row, at)) * factor * load(ahead(gain, at)))


@inlined
def _rotate(heads: Any, cos: Any, sin: Any) -> None:
    half = heads.shape[1] // 2
    for head in range(len(heads)):
        lows, highs = heads[head, :half], heads[head, half:]
        for at in range(half):
            low, high = lows[at], highs[at]
            lows[at] = low * cos[at] - high * sin[at]
            highs[at] = high * cos[at] + low * sin[at]


@inlined
def _gate_row(both: Any, width: int, output: Any) -> None:
    """silu(first half of a row) * its second half"""
    zero, one = splat(0), splat(1)
    for at in range(0, width, LANES):
        gate = load(ahead(both, at))
        decay = exp(if_less(gate, zero, gate, zero - gate))
        silu = gate * if_less(gate, zero, decay, one) / (one + decay)
        store(ahead(output, at), silu * load(ahead(both, width + at)))
