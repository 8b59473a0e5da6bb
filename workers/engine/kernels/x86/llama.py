"""The decoder layer of Llama, Mistral and Qwen2, in one call before attention and one after.

When few tokens are decoded, much of a step's time goes into calling operations. The mathematics is
unchanged, and the start-up comparison checks it like any other path.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from logprobe_workers.engine.kernels.x86.compiling import barrier, inlined, parallel, thread_rows
from logprobe_workers.engine.kernels.x86.functions import exp, sum_lanes
from logprobe_workers.engine.kernels.x86.linear import NativeColumns, matmul, pack_weights
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    address,
    fma,
    load,
    offset,
    splat,
    store,
    where_less,
)

_FAMILIES = [
    f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2")
]


class FusedLlamaLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._attend = ALL_ATTENTION_FUNCTIONS[attention.config._attn_implementation]
        self._dim, self._mlp_width = attention.head_dim, mlp.up_proj.out_features
        qkv = attention.q_proj, attention.k_proj, attention.v_proj
        self._heads = [projection.out_features // self._dim for projection in qkv]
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
        panels, biases = pack_weights(torch.cat([layer.weight for layer in layers]), bias)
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
        query_end, key_end = self._heads[0], self._heads[0] + self._heads[1]
        heads = np.empty((len(rows), sum(self._heads), self._dim), np.float32)
        normed, outputs, counters = np.empty_like(rows), np.empty_like(rows), np.zeros(4, int)
        buffers = normed, heads.reshape(len(rows), -1), heads, counters
        _before_attention(threads, rows, self._before, (cos, sin, key_end), buffers)
        by_head = heads.transpose(1, 0, 2)[None]
        parts = by_head[:, :query_end], by_head[:, query_end:key_end], by_head[:, key_end:]
        attended, _ = self._attend(self, *map(torch.from_numpy, parts), attention_mask, **others)
        gate_up = np.empty((len(rows), 2 * self._mlp_width), np.float32)
        buffers = normed, gate_up, np.empty((len(rows), self._mlp_width), np.float32), counters
        attended = attended.numpy().reshape(len(rows), -1)
        _after_attention(threads, rows, attended, self._after, buffers, outputs)
        return torch.from_numpy(outputs[None])


def fuse_llama_layers(model: Any) -> None:
    if type(model).__module__ in _FAMILIES and model.config.hidden_act == "silu":
        layers = model.base_model.layers
        for place, layer in enumerate(layers):
            if _is_supported(layer.self_attn, layer.mlp):
                layers[place] = FusedLlamaLayer(layer)


def _is_supported(attention: Any, mlp: Any) -> bool:
    """Whether the kernels fit: they take whole vectors, and add the residual in place of a bias."""
    heads = attention.q_proj.out_features + 2 * attention.k_proj.out_features
    has_bias = attention.o_proj.bias is not None or mlp.down_proj.bias is not None
    return not has_bias and all(size % LANES == 0 for size in (heads, *mlp.up_proj.weight.shape))


def _norm(norm: Any) -> tuple[Any, float]:
    return norm.weight.detach().numpy().copy(), float(norm.variance_epsilon)


@parallel
def _before_attention(rows: Any, weights: Any, rope: Any, buffers: Any) -> None:
    (gain, epsilon, qkv_proj, biases), (cos, sin, key_end) = weights, rope
    normed, qkv, heads, counters = buffers  # heads is qkv as [tokens, all heads, dim]
    _rms_norm(rows, gain, epsilon, normed)
    barrier()
    matmul(normed, qkv_proj, biases, qkv, address(counters))
    barrier()
    for token in thread_rows(len(qkv)):
        _apply_rope(heads[token, :key_end], cos[token], sin[token])


@parallel
def _after_attention(rows: Any, attended: Any, weights: Any, buffers: Any, outputs: Any) -> None:
    o_proj, gain, epsilon, gate_up_proj, biases, down_proj = weights
    normed, gate_up, gated, counters = buffers
    matmul(attended, o_proj, rows, outputs, offset(address(counters), 1))
    barrier()
    _rms_norm(outputs, gain, epsilon, normed)
    barrier()
    matmul(normed, gate_up_proj, biases, gate_up, offset(address(counters), 2))
    barrier()
    for row in thread_rows(len(gated)):
        _silu_and_mul(address(gate_up[row]), gated.shape[1], address(gated[row]))
    barrier()
    matmul(gated, down_proj, outputs, outputs, offset(address(counters), 3))


@inlined
def _rms_norm(rows: Any, gain: Any, epsilon: float, outputs: Any) -> None:
    for index in thread_rows(len(rows)):
        row, output, squares = address(rows[index]), address(outputs[index]), splat(0)
        for at in range(0, len(gain), LANES):
            squares = fma(load(offset(row, at)), load(offset(row, at)), squares)
        factor = splat(1 / np.sqrt(sum_lanes(squares) / len(gain) + epsilon))
        for at in range(0, len(gain), LANES):
            scaled = load(offset(row, at)) * factor
            store(offset(output, at), scaled * load(offset(address(gain), at)))


@inlined
def _apply_rope(heads: Any, cos: Any, sin: Any) -> None:
    half = heads.shape[1] // 2
    for head in range(len(heads)):
        lows, highs = heads[head, :half], heads[head, half:]
        for at in range(half):
            low, high = lows[at], highs[at]
            lows[at] = low * cos[at] - high * sin[at]
            highs[at] = high * cos[at] + low * sin[at]


@inlined
def _silu_and_mul(gate_up: Any, width: int, output: Any) -> None:
    """silu(first half of a row) * its second half"""
    zero, one = splat(0), splat(1)
    for at in range(0, width, LANES):
        gate = load(offset(gate_up, at))
        decay = exp(where_less(gate, zero, gate, zero - gate))
        silu = gate * where_less(gate, zero, decay, one) / (one + decay)
        store(offset(output, at), silu * load(offset(gate_up, width + at)))
