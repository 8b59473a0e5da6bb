"""Runs all of a step's tokens as one unpadded row through transformers' own model classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from workers.engine.attention import AttentionRule, ReferenceAttention
from workers.engine.output_head import OutputHead
from workers.engine.step import Segment
from workers.jobs import Ids

Attention = Callable[[Tensor, Tensor, Tensor, AttentionRule], Tensor]
AttentionFactory = Callable[[list[Segment], torch.device], Attention]

_IMPLEMENTATION = "logprobe_packed"
# Arguments that models hand to attention and that have no bearing on its result here.
_HARMLESS = frozenset(
    {
        *("dropout", "position_ids", "use_cache", "cache_position", "return_dict"),
        *("output_attentions", "output_hidden_states", "output_router_logits"),
    }
)


class UnsupportedModelError(Exception):
    """The packed path would not give this model's own numbers."""


@dataclass
class _Pass:
    """One forward pass's state, which reaches the attention function as a keyword argument."""

    pools: list[tuple[Tensor, Tensor]]  # keys and values by call order: [slots, kv heads, dim]
    slots: Tensor  # [tokens]
    attention: Attention
    calls: int = 0


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    packed_pass: _Pass | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if packed_pass is None:
        raise UnsupportedModelError("it does not hand keyword arguments on to attention")
    unknown = [name for name, v in others.items() if v is not None and name not in _HARMLESS]
    if unknown or attention_mask is not None:
        raise UnsupportedModelError(f"its attention takes {', '.join(unknown) or 'its own mask'}")
    # [1, heads, tokens, dim] -> [tokens, heads, dim]
    query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    if packed_pass.calls == len(packed_pass.pools):  # the first pass shows the pools' shapes
        packed_pass.pools.append((key.new_empty(key.shape), value.new_empty(value.shape)))
    keys, values = packed_pass.pools[packed_pass.calls]
    packed_pass.calls += 1
    # All new keys and values are written before any is read: segments read each other's.
    keys.index_copy_(0, packed_pass.slots, key)
    values.index_copy_(0, packed_pass.slots, value)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = AttentionRule(scale, sliding_window, softcap)
    return packed_pass.attention(query, keys, values, rule)[None], None


class PackedRunner:
    whole_prompts = False
    shares_prefixes = True

    @torch.inference_mode()
    def __init__(self, model: Any, attention: AttentionFactory = ReferenceAttention) -> None:
        AttentionInterface.register(_IMPLEMENTATION, _packed_attention)
        model.set_attn_implementation(_IMPLEMENTATION)
        self.device: torch.device = model.device
        self._attention = attention
        self._backbone = model.base_model
        self._head = OutputHead(model)
        self._pools: list[tuple[Tensor, Tensor]] = []
        first = np.zeros(1, np.int64)
        self._hidden = self._run([Segment(first, first, 0)])[0]  # [slots, hidden]
        if not self._pools:
            raise UnsupportedModelError("it does not use transformers' attention interface")
        self.vocab_size: int = self._head(self._hidden).shape[1]
        self.capacity = 1

    @property
    def bytes_per_slot(self) -> int:
        return sum(pool[0].nbytes for pair in [*self._pools, (self._hidden,)] for pool in pair)

    @torch.inference_mode()
    def allocate(self, capacity: int) -> None:
        """Replace the pool. It stays uninitialised: no slot is read before it is written."""

        def resized(pool: Tensor) -> Tensor:
            return pool.new_empty((capacity, *pool.shape[1:]))

        self._pools = [(resized(keys), resized(values)) for keys, values in self._pools]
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
        state = _Pass(self._pools, slots, self._attention(segments, self.device))
        output = self._backbone(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, packed_pass=state
        )
        return output.last_hidden_state[0], slots
