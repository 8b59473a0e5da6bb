"""Llama's decoder layer in a quarter of the calls.

When few tokens are decoded, much of a step's time goes into calling operations. The mathematics is
unchanged, and the start-up comparison checks it like any other path.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from workers.engine.kernels.x86.compiling import inlined, parallel
from workers.engine.kernels.x86.functions import exp, total
from workers.engine.kernels.x86.linear import NativeLinear
from workers.engine.kernels.x86.simd import LANES, address, ahead, fma, if_less, load, splat, store


class FusedLlamaLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._config, self._scaling = attention.config, attention.scaling
        self._epsilon = float(layer.input_layernorm.variance_epsilon)
        self._dim = attention.head_dim
        inward = attention.q_proj, attention.k_proj, attention.v_proj
        self._heads = [projection.out_features // self._dim for projection in inward]
        groups = inward, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]
        # Tuples, since looking up a submodule or parameter costs as much as a small operation.
        self._projections = tuple(
            NativeLinear(torch.cat([part.weight for part in group]), None) for group in groups
        )
        norms = layer.input_layernorm, layer.post_attention_layernorm
        self._gains = tuple(norm.weight.detach().numpy().copy() for norm in norms)

    def forward(
        self,
        hidden: Tensor,  # [1, tokens, hidden]
        attention_mask: Tensor | None,
        position_embeddings: tuple[Tensor, Tensor],
        **others: Any,
    ) -> Tensor:
        inward, outward, widening, narrowing = self._projections
        rows = np.ascontiguousarray(hidden.numpy()[0])
        heads = inward.product(self._normalised(rows, 0)).reshape(len(rows), -1, self._dim)
        cos, sin = (np.ascontiguousarray(angles.numpy()[0]) for angles in position_embeddings)
        _rotate(heads, self._heads[0] + self._heads[1], cos, sin)
        by_head = torch.from_numpy(heads.transpose(1, 0, 2)[None])
        query, key, value = by_head.split_with_sizes(self._heads, 1)
        attend = ALL_ATTENTION_FUNCTIONS[self._config._attn_implementation]
        mixed, _ = attend(self, query, key, value, attention_mask, scaling=self._scaling, **others)
        rows = outward.product(mixed.numpy().reshape(len(rows), -1), added=rows)
        both = widening.product(self._normalised(rows, 1))
        gated = np.empty((len(rows), both.shape[1] // 2), np.float32)
        _gate(both, gated)
        return torch.from_numpy(narrowing.product(gated, added=rows)[None])

    def _normalised(self, rows: Any, which: int) -> Any:
        outputs = np.empty_like(rows)
        _normalise(rows, self._gains[which], self._epsilon, outputs)
        return outputs


def fuse_llama_layers(model: Any) -> None:
    config = model.config
    if (
        type(model).__module__ == "transformers.models.llama.modeling_llama"
        and config.hidden_act == "silu"
        and not (config.attention_bias or config.mlp_bias)
        and config.hidden_size % LANES == config.intermediate_size % LANES == 0
    ):
        layers = model.base_model.layers
        for place, layer in enumerate(layers):
            layers[place] = FusedLlamaLayer(layer)


@parallel
def _normalise(rows: Any, gain: Any, epsilon: float, outputs: Any) -> None:
    for row in prange(len(rows)):
        _normalise_row(address(rows[row]), address(gain), len(gain), epsilon, address(outputs[row]))


@inlined
def _normalise_row(row: Any, gain: Any, width: int, epsilon: float, output: Any) -> None:
    squares = splat(0)
    for at in range(0, width, LANES):
        squares = fma(load(ahead(row, at)), load(ahead(row, at)), squares)
    factor = splat(1 / np.sqrt(total(squares) / width + epsilon))
    for at in range(0, width, LANES):
        store(ahead(output, at), load(ahead(row, at)) * factor * load(ahead(gain, at)))


@parallel
def _rotate(heads: Any, turned: int, cos: Any, sin: Any) -> None:
    """RoPE on the first `turned` of heads [tokens, heads, dim], with angles [tokens, dim]."""
    half = heads.shape[2] // 2
    for token in prange(len(heads)):
        for head in range(turned):
            lows, highs = heads[token, head, :half], heads[token, head, half:]
            for at in range(half):
                low, high = lows[at], highs[at]
                lows[at] = low * cos[token, at] - high * sin[token, at]
                highs[at] = high * cos[token, at] + low * sin[token, at]


@parallel
def _gate(both: Any, outputs: Any) -> None:
    """silu(first half of a row) * its second half"""
    for row in prange(len(both)):
        _gate_row(address(both[row]), outputs.shape[1], address(outputs[row]))


@inlined
def _gate_row(both: Any, width: int, output: Any) -> None:
    zero, one = splat(0), splat(1)
    for at in range(0, width, LANES):
        gate = load(ahead(both, at))
        decay = exp(if_less(gate, zero, gate, zero - gate))
        silu = gate * if_less(gate, zero, decay, one) / (one + decay)
        store(ahead(output, at), silu * load(ahead(both, width + at)))
