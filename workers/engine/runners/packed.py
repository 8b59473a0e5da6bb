"""Runs all of a step's tokens as one unpadded row through transformers' own model classes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from workers.engine.kernels.reference.attention import AttentionRule, ReferenceAttention
from workers.engine.runners.architecture import MaskRule, sliding_window
from workers.engine.runners.output_head import OutputHead, backbone_of
from workers.engine.runners.runner import UnsupportedModelError
from workers.engine.scheduling.step import Segment
from workers.messages.jobs import Ids

Attention = Callable[[Tensor, Tensor, Tensor, AttentionRule], Tensor]
AttentionFactory = Callable[[list[Segment], torch.device], Attention]

_IMPLEMENTATION = "logprobe_packed"
_FIRST_PASS = "logprobe_first_pass"
# Arguments that models hand to attention and that have no bearing on its result here.
_HARMLESS = frozenset(
    {
        *("dropout", "position_ids", "use_cache", "cache_position", "return_dict"),
        *("output_attentions", "output_hidden_states", "output_router_logits"),
        *("logits_to_keep", "is_causal", "sliding_window"),  # the mask decides on the last two
    }
)


@dataclass(frozen=True)
class Layer:
    """One call of attention. Some models make two in a decoder layer."""

    keys: Tensor  # [slots, kv heads, dim]
    values: Tensor  # [slots, kv heads, value dim]
    heads: int
    rule: AttentionRule


@dataclass
class _Pass:
    """One forward pass's state, which reaches the attention function as a keyword argument."""

    layers: list[Layer]  # in call order
    slots: Tensor  # [tokens]
    attention: Attention
    window: int
    calls: int = 0


def _describe_mask(*, mask_function: MaskRule, device: torch.device, **_: Any) -> Tensor:
    """Stands in for a mask in the first pass, and carries its rule to the layers that get it."""
    mask = torch.zeros(1, 1, 1, 1, device=device)
    vars(mask)["rule"] = mask_function
    return mask


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    packed_pass: _Pass | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if packed_pass is None:
        raise UnsupportedModelError("it does not hand keyword arguments on to attention")
    if unknown := [name for name, v in others.items() if v is not None and name not in _HARMLESS]:
        raise UnsupportedModelError(f"its attention takes {', '.join(unknown)}")
    # [1, heads, tokens, dim] -> [tokens, heads, dim]
    query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    if packed_pass.calls == len(packed_pass.layers):  # the first pass shows what the layers are
        if (mask_rule := getattr(attention_mask, "rule", None)) is None:
            raise UnsupportedModelError("it makes its own attention mask")
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        rule = AttentionRule(scale, sliding_window(mask_rule, packed_pass.window), softcap)
        pools = key.new_empty(key.shape), value.new_empty(value.shape)
        packed_pass.layers.append(Layer(*pools, query.shape[1], rule))
    elif attention_mask is not None:
        raise UnsupportedModelError("it makes its own attention mask")
    layer = packed_pass.layers[packed_pass.calls]
    packed_pass.calls += 1
    # All new keys and values are written before any is read: segments read each other's.
    layer.keys.index_copy_(0, packed_pass.slots, key)
    layer.values.index_copy_(0, packed_pass.slots, value)
    return packed_pass.attention(query, layer.keys, layer.values, layer.rule)[None], None


class PackedRunner:
    kind = "packed"
    reason = "it matches eager transformers at start-up"
    whole_prompts = False
    shares_prefixes = True

    @torch.inference_mode()
    def __init__(self, model: Any, window: int) -> None:
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.attention: AttentionFactory = ReferenceAttention
        self.layers: list[Layer] = []
        self._window = window
        self._backbone = backbone_of(model)
        self._head = OutputHead(model)
        AttentionInterface.register(_FIRST_PASS, _packed_attention)
        AttentionMaskInterface.register(_FIRST_PASS, _describe_mask)
        model.set_attn_implementation(_FIRST_PASS)
        first = np.zeros(1, np.int64)
        self._hidden = self._run([Segment(first, first, 0)])[0]  # [slots, hidden]
        if not self.layers:
            raise UnsupportedModelError("it does not use transformers' attention interface")
        # For a name without a mask function, transformers does no work on masks.
        AttentionInterface.register(_IMPLEMENTATION, _packed_attention)
        model.set_attn_implementation(_IMPLEMENTATION)
        self.vocab_size: int = self._head(self._hidden).shape[1]
        self.capacity = 1

    @property
    def bytes_per_slot(self) -> int:
        pools = [pool for layer in self.layers for pool in (layer.keys, layer.values)]
        return sum(pool[0].nbytes for pool in [*pools, self._hidden])

    @torch.inference_mode()
    def allocate(self, capacity: int) -> None:
        def resized(pool: Tensor) -> Tensor:
            # Writing it now makes the kernel hand the pages over, which would otherwise slow steps.
            return pool.new_zeros((capacity, *pool.shape[1:]))

        self.layers = [
            replace(layer, keys=resized(layer.keys), values=resized(layer.values))
            for layer in self.layers
        ]
        self._hidden = resized(self._hidden)
        self.capacity = capacity

    def forward(self, segments: list[Segment]) -> Tensor:
        hidden, slots = self._run(segments)
        self._hidden.index_copy_(0, slots, hidden)
        return hidden.isfinite().all()

    def logits(self, slots: Ids) -> Tensor:
        rows = torch.as_tensor(slots, device=self.device)
        return self._head(self._hidden.index_select(0, rows))

    def _run(self, segments: list[Segment]) -> tuple[Tensor, Tensor]:
        columns = [
            (s.tokens[s.start :], np.arange(s.start, len(s.slots)), s.slots[s.start :])
            for s in segments
        ]
        tokens, positions, slots = torch.as_tensor(np.hstack(columns), device=self.device)
        state = _Pass(self.layers, slots, self.attention(segments, self.device), self._window)
        output = self._backbone(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, packed_pass=state
        )
        return output.last_hidden_state[0], slots
