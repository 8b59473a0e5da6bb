"""Attention over the slot pool in plain PyTorch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.kernels.interface import Array, Layer
from logprobe_workers.engine.kernels.reference.attention_plan import plan_attention
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.kernels.tiles import cut_at_images, seen_by_all


class ReferenceAttention:
    def __init__(
        self, feed: Feed, table: SlotTable, layers: list[Layer], padded: int | None = None
    ) -> None:
        feed = cut_at_images(feed)
        calls = plan_attention(table.segments(feed), (seen_by_all(feed) > feed.starts).tolist())
        # Where each packed row lies among the calls' concatenated outputs.
        places, total = np.empty(len(feed.tokens), np.int64), 0
        for call in calls:
            places[call.queries.ravel()[call.real]] = total + call.real
            total += call.queries.size
        self._in_order = total == len(places) and np.array_equal(places, np.arange(total))
        self._masks: dict[int | None, list[Tensor]] = {}
        self.arrays: list[Array] = [places]
        for call in calls:
            self.arrays += [call.queries.ravel(), call.slots.ravel(), call.distances]

    def __call__(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, inputs: list[Tensor]
    ) -> Tensor:
        new_slots, places, *calls = inputs
        layer.keys.index_copy_(0, new_slots, key.to(layer.keys.dtype))
        layer.values.index_copy_(0, new_slots, value.to(layer.values.dtype))
        window, outputs = layer.rule.window, []
        if window not in self._masks:
            self._masks[window] = [_mask(distances, window, query) for distances in calls[2::3]]
        is_single = len(self._masks[window]) == 1 and self._in_order
        for rows, slots, mask in zip(calls[::3], calls[1::3], self._masks[window], strict=True):
            queries = query if is_single else query.index_select(0, rows)
            keys, values = layer.keys.index_select(0, slots), layer.values.index_select(0, slots)
            outputs.append(_attend(queries, keys.float(), values.float(), mask, layer))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output if self._in_order else output.index_select(0, places)


def _mask(distances: Tensor, window: int | None, like: Tensor) -> Tensor:
    """[groups, queries, keys] -> [groups, 1, queries, keys]"""
    hidden = distances < 0 if window is None else (distances < 0) | (distances >= window)
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    """query [groups * queries, heads, dim]; key and value [groups * keys, kv heads, dim]."""
    groups, _, queries, keys = mask.shape
    heads, kv_heads, rule = query.shape[1], key.shape[1], layer.rule
    key = key.view(groups, keys, kv_heads, -1).transpose(1, 2)
    value = value.view(groups, keys, kv_heads, -1).transpose(1, 2)
    query = query.reshape(groups, queries, heads, -1).transpose(1, 2)
    if rule.softcap is None and layer.sinks is None:
        output = scaled_dot_product_attention(
            query, key, value, mask, scale=rule.scale, enable_gqa=True
        )
    else:
        grouped = query.unflatten(1, (kv_heads, -1))  # [groups, kv heads, share, queries, dim]
        scores = (grouped @ key[:, :, None].transpose(-1, -2)) * rule.scale
        if rule.softcap is not None:
            scores = (scores / rule.softcap).tanh_() * rule.softcap
        scores = scores + mask[:, None]
        if layer.sinks is not None:
            sinks = layer.sinks.view(kv_heads, -1, 1, 1).expand(groups, -1, -1, queries, 1)
            scores = torch.cat([scores, sinks], dim=-1)
        weights = scores.softmax(-1)[..., :keys]
        output = (weights @ value[:, :, None]).flatten(1, 2)
    return output.transpose(1, 2).flatten(0, 1)
