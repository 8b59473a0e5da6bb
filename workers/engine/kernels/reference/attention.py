"""Attention over the slot pool in plain PyTorch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from workers.engine.kernels.reference.attention_plan import plan_attention
from workers.engine.scheduling.step import Segment


@dataclass(frozen=True)
class AttentionRule:
    """How one layer turns query-key products into weights."""

    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None


class ReferenceAttention:
    """Prepared once for a step's segments, then called by every layer."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self._batches = plan_attention(segments)
        self._queries = [torch.as_tensor(b.queries.ravel(), device=device) for b in self._batches]
        self._slots = [torch.as_tensor(b.slots.ravel(), device=device) for b in self._batches]
        self._masks: dict[int | None, list[Tensor]] = {}
        # Where each packed row lies among the batches' concatenated outputs.
        places = np.empty(sum(segment.new_count for segment in segments), np.int64)
        total = 0
        for batch in self._batches:
            places[batch.queries.ravel()[batch.real]] = total + batch.real
            total += batch.queries.size
        in_order = total == len(places) and np.array_equal(places, np.arange(total))
        self._places = None if in_order else torch.as_tensor(places, device=device)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, rule: AttentionRule
    ) -> Tensor:
        """queries [tokens, heads, dim]; keys and values [slots, kv heads, dim], the step's own
        already written. Returns [tokens, heads, value dim]."""
        outputs = []
        single = len(self._batches) == 1 and self._places is None
        for rows, slots, mask in zip(
            self._queries, self._slots, self._masks_for(rule, queries), strict=True
        ):
            query = queries if single else queries.index_select(0, rows)
            key, value = keys.index_select(0, slots), values.index_select(0, slots)
            outputs.append(_attend(query, key, value, mask, rule))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output if self._places is None else output.index_select(0, self._places)

    def _masks_for(self, rule: AttentionRule, like: Tensor) -> list[Tensor]:
        if rule.window not in self._masks:
            self._masks[rule.window] = masks = []
            for batch in self._batches:
                hidden = batch.distances < 0
                if rule.window is not None:
                    hidden |= batch.distances >= rule.window
                mask = like.new_zeros(hidden.shape)
                mask.masked_fill_(torch.as_tensor(hidden, device=like.device), -torch.inf)
                masks.append(mask[:, None])  # [groups, 1, queries, keys]
        return self._masks[rule.window]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rule: AttentionRule) -> Tensor:
    """query [groups * queries, heads, dim]; key and value [groups * keys, kv heads, dim]."""
    groups, _, queries, keys = mask.shape
    heads, kv_heads = query.shape[1], key.shape[1]
    key = key.view(groups, keys, kv_heads, -1).transpose(1, 2)
    value = value.view(groups, keys, kv_heads, -1).transpose(1, 2)
    query = query.view(groups, queries, heads, -1).transpose(1, 2)
    if rule.softcap is None:
        output = scaled_dot_product_attention(
            query, key, value, mask, scale=rule.scale, enable_gqa=True
        )
    else:
        grouped = query.unflatten(1, (kv_heads, -1))  # [groups, kv heads, share, queries, dim]
        scores = (grouped @ key[:, :, None].transpose(-1, -2)).float() * rule.scale
        scores = (scores / rule.softcap).tanh_() * rule.softcap + mask[:, None]
        output = (scores.softmax(-1).to(value.dtype) @ value[:, :, None]).flatten(1, 2)
    return output.transpose(1, 2).flatten(0, 1)
