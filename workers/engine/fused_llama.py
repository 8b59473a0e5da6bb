"""Llama's decoder layer in a third of the operations, for float32 on CPU.

When few tokens are decoded, a step's time goes into calling operations, not into arithmetic. The
mathematics is unchanged, and the start-up comparison checks it like any other path.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from workers.engine.onednn import PrepackedLinear


class _Rotations:
    """Rotary angles as complex numbers, made once per forward pass for all layers."""

    def __init__(self) -> None:
        self._cos: Tensor | None = None
        self._turns = torch.empty(0)

    def __call__(self, cos: Tensor, sin: Tensor) -> Tensor:
        if cos is not self._cos:
            half = cos.shape[-1] // 2  # the second half repeats the first
            self._cos = cos
            self._turns = torch.complex(cos[0, :, None, :half], sin[0, :, None, :half])
        return self._turns  # [tokens, 1, dim / 2]


class FusedLlamaLayer(nn.Module):
    def __init__(self, layer: Any, rotations: _Rotations) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._config, self._scaling = attention.config, attention.scaling
        self._rotations = rotations
        self._epsilon = layer.input_layernorm.variance_epsilon
        self._dim = attention.head_dim
        self._heads = [
            projection.out_features // self._dim
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        ]

        def paired(weight: Tensor) -> Tensor:
            # RoPE turns feature i with feature i + dim / 2. Placed side by side they are one
            # complex number, and a query-key product does not depend on the features' order.
            pairs: Tensor = (
                weight.unflatten(0, (-1, 2, self._dim // 2)).transpose(1, 2).flatten(0, 2)
            )
            return pairs

        rotated = [paired(attention.q_proj.weight), paired(attention.k_proj.weight)]
        weights = (
            torch.cat([*rotated, attention.v_proj.weight]),
            attention.o_proj.weight,
            torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            mlp.down_proj.weight,
        )
        # Tuples, since looking up a submodule or parameter costs as much as a small operation.
        self._projections = tuple(PrepackedLinear(weight, None) for weight in weights)
        norms = (layer.input_layernorm, layer.post_attention_layernorm)
        self._gains = tuple(norm.weight.detach().clone() for norm in norms)

    def forward(
        self,
        hidden: Tensor,  # [1, tokens, hidden]
        attention_mask: Tensor | None,
        position_embeddings: tuple[Tensor, Tensor],
        **others: Any,
    ) -> Tensor:
        inward, outward, widening, narrowing = self._projections
        heads = inward.forward(self._normalise(hidden, 0)).view(hidden.shape[1], -1, self._dim)
        turned = heads[:, : self._heads[0] + self._heads[1]].view(torch.complex64)
        turned.mul_(self._rotations(*position_embeddings))
        query, key, value = heads.transpose(0, 1)[None].split_with_sizes(self._heads, 1)
        attend = ALL_ATTENTION_FUNCTIONS[self._config._attn_implementation]
        mixed, _ = attend(self, query, key, value, attention_mask, scaling=self._scaling, **others)
        hidden = outward.added_to(hidden, mixed.flatten(2))
        gate, up = widening.forward(self._normalise(hidden, 1)).chunk(2, -1)
        return narrowing.added_to(hidden, nn.functional.silu(gate).mul_(up))

    def _normalise(self, hidden: Tensor, which: int) -> Tensor:
        gain = self._gains[which]
        return torch.rms_norm(hidden, gain.shape, gain, self._epsilon)


def fuse_llama_layers(model: Any) -> None:
    config = model.config
    if (
        type(model).__module__ == "transformers.models.llama.modeling_llama"
        and config.hidden_act == "silu"
        and not (config.attention_bias or config.mlp_bias)
    ):
        layers, rotations = model.base_model.layers, _Rotations()
        for place, layer in enumerate(layers):
            layers[place] = FusedLlamaLayer(layer, rotations)
