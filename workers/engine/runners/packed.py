"""Runs all of a step's tokens as one row through transformers' own model classes.

`forward` only launches: nothing in it reads a value from the device.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.kernels.interface import Array, Backend, Graphs, Layer
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.pools import Costs, Pools, Traits
from logprobe_workers.engine.runners import compiling, joining, long_rope, recurrence
from logprobe_workers.engine.runners.adapters import Adapters
from logprobe_workers.engine.runners.architecture import freeze_rope, rope_switch
from logprobe_workers.engine.runners.graphs import bucket_for, buckets_within, sample_feed
from logprobe_workers.engine.runners.output_head import OutputHead, backbone_of
from logprobe_workers.engine.runners.packed_attention import Call, attending, install_attention
from logprobe_workers.engine.runners.runner import GraphError, UnsupportedModelError

_COMPILED_FOR = 96  # tokens; the code serves any number above 1


@dataclass(frozen=True)
class _Pass:
    arrays: list[Array]
    run: Callable[[list[Tensor]], Tensor]  # on those arrays, or for a graph on others like them


class PackedRunner:
    kind = "packed"
    reason = "it matches eager transformers at start-up"
    recomputed_tokens = 0

    @torch.inference_mode()
    def __init__(self, model: Any, window: int, backend: Backend) -> None:
        self.backend = backend
        self.dtype: torch.dtype = model.dtype
        self._model = model
        self.adapters = Adapters(model)
        self._backbone = backbone_of(model)
        self._head = OutputHead(model)
        self._graphs: Graphs | None = None
        self._sliding_table: SlotTable | None = None
        if (switch := rope_switch(model.config.get_text_config(), window)) is None:
            freeze_rope(model)
        else:
            long_rope.precompute(model, switch, window)
        self.layers, self._hidden = install_attention(model, window)  # [slots, hidden]
        self._recurrence = None
        if recurrence.mixers_of(self._backbone):
            self._recurrence = recurrence.Recurrence(self._backbone, self._hidden.to(self.dtype))
        elif not self.layers:
            raise UnsupportedModelError("it does not use transformers' attention interface")
        # A sequence resumes by one kind of history only.
        spans = [layer.rule.window or 0 for layer in self.layers if self._recurrence is None]
        self.traits = Traits(rope_switch=switch, sliding_window=max(spans, default=0))
        self.vocab_size: int = self._head(self._hidden).shape[1]

    @property
    def costs(self) -> Costs:
        sliding = sum(_slot_bytes(layer) for layer in self.layers if self._is_sliding(layer))
        whole = self._hidden[0].nbytes + sum(map(_slot_bytes, self.layers))
        return Costs(
            whole - sliding, sliding, self._recurrence.state_bytes if self._recurrence else 0
        )

    @torch.inference_mode()
    def use(self, backend: Backend) -> None:
        """Switch to a backend, or pick up replaced layers. The pools must be allocated."""
        self.backend, self._graphs, self._head = backend, None, OutputHead(self._model)
        compiling.restore_layers(self._backbone)
        joining.separate_projections(self._backbone)
        if backend.joins_projections:
            joining.join_projections(self._backbone)
        if backend.compiler is not None:
            compiling.compile_layers(self._backbone, backend.compiler)
            feed = self._sample(_COMPILED_FOR, self.pools.window, seed=0)
            with compiling.compiling_now():
                self._run_without_graph(self._prepare(feed, None))
        self._record_graphs()

    @torch.inference_mode()
    def allocate(self, pools: Pools) -> None:
        def resized(pool: Tensor, slots: int) -> Tensor:
            # Writing it now makes the kernel hand the pages over, which would otherwise slow steps.
            return pool.new_zeros((slots + 1, *pool.shape[1:]))  # the last slot takes padding

        def with_pools(layer: Layer) -> Layer:
            slots = (
                pools.sliding_slots
                if pools.sliding_slots and self._is_sliding(layer)
                else pools.slots
            )
            keys = resized(layer.keys, slots)
            values = keys if layer.values is layer.keys else resized(layer.values, slots)
            return replace(layer, keys=keys, values=values)

        self._graphs, self._sliding_table, self.pools = None, None, pools
        self.layers = list(map(with_pools, self.layers))
        self._hidden = resized(self._hidden, pools.slots)
        shape = pools.rows, pools.window, self.backend.device
        self.table = SlotTable(pools.slots, *shape)
        if pools.sliding_slots:
            self._sliding_table = SlotTable(pools.sliding_slots, *shape, self.traits.sliding_window)
        if self._recurrence is not None:
            self._recurrence.allocate(pools.states)
        try:
            self._record_graphs()  # they hold the pools' addresses
        except Exception as error:
            raise GraphError from error

    def forward(self, feed: Feed) -> Tensor | None:
        for table, part, _ in self._groups(feed):
            table.catch_up(part, self.backend.transfer.upload)
        if not len(feed.tokens):
            return None
        if feed.adapters is not None and feed.adapters.any():
            # Neither a graph nor compiled code would run the adapters' hooks.
            [by_token] = self.backend.transfer.upload([feed.adapters.repeat(feed.counts)])
            with self.adapters.applied(feed.adapters.tolist(), by_token):
                return self._run_eagerly(feed)
        padded = None if self._graphs is None else bucket_for(len(feed.tokens))
        prepared = self._prepare(feed, padded)
        if self._graphs is not None and padded is not None and prepared.arrays in self._graphs:
            return self._graphs.replay(prepared.arrays)
        with self._stance():
            return self._run_without_graph(prepared)

    def logits(self, slots: Tensor) -> Tensor:
        return self._head(self._hidden.index_select(0, slots))

    def survey(self, feeds: list[Feed]) -> None:
        def run(feed: Feed) -> None:
            self.table.catch_up(feed, self.backend.transfer.upload)
            self._run_eagerly(feed)

        self.adapters.survey((len(feed.tokens), partial(run, feed)) for feed in feeds)

    def _run_eagerly(self, feed: Feed) -> Tensor:
        with self._stance("force_eager"):
            return self._run_without_graph(self._prepare(feed, None))

    def _is_sliding(self, layer: Layer) -> bool:
        return self.traits.sliding_window > 0 and layer.rule.window is not None

    def _groups(self, feed: Feed) -> list[tuple[SlotTable, Feed, list[Layer]]]:
        """The layers, grouped by the table of slots that they use, each group with its feed."""
        if self._sliding_table is None:
            return [(self.table, feed, self.layers)]
        return [
            (self.table, feed, [layer for layer in self.layers if not self._is_sliding(layer)]),
            (
                self._sliding_table,
                feed.sliding or feed,
                list(filter(self._is_sliding, self.layers)),
            ),
        ]

    def _prepare(self, feed: Feed, padded: int | None) -> _Pass:
        """Build a pass. Its arrays are the tokens, their rows and positions; each group's slots and
        attention metadata; LongRoPE's position ids; and the recurrent layers' pieces."""

        def column(values: Array, padding: int = 0) -> Array:
            if padded is None:
                return values
            return np.concatenate([values, np.full(padded - len(values), padding)])

        rows = column(feed.token_rows, self.table.rows)
        arrays = [column(feed.tokens), rows, column(feed.positions)]
        attended: dict[Layer, Any] = {}
        tables = []
        for table, part, layers in self._groups(feed):
            table.note(part)
            tables.append((table, first := len(arrays)))
            arrays.append(column(part.slots, table.capacity))
            if layers:
                attention = self.backend.attention(part, table, layers, padded)
                arrays += attention.arrays
                attended |= dict.fromkeys(layers, (attention, slice(first, len(arrays))))
        position_ids_at = 2
        if (switch := self.traits.rope_switch) is not None:
            is_long = 0 if feed.is_long is None else feed.is_long.repeat(feed.counts)
            position_ids_at = len(arrays)
            arrays.append(column(feed.positions + switch * is_long))
        pieces = slice(len(arrays), None)
        if self._recurrence is not None:
            arrays += self._recurrence.arrays(feed)

        def run(inputs: list[Tensor]) -> Tensor:
            tokens, rows, positions = inputs[:3]
            [ids, *_] = [table.append(tokens, rows, positions, inputs[at]) for table, at in tables]
            calls = [(attended[x][0], x, inputs[attended[x][1]]) for x in self.layers]
            with recurrence.running(inputs[pieces]):
                return self._run(ids, inputs[position_ids_at], inputs[3], calls)

        return _Pass(arrays, run)

    def _run_without_graph(self, prepared: _Pass) -> Tensor:
        return prepared.run(self.backend.transfer.upload(prepared.arrays))

    def _run(self, ids: Tensor, positions: Tensor, slots: Tensor, calls: list[Call]) -> Tensor:
        inputs = {"input_ids": ids[None], "position_ids": positions[None]}
        with attending(calls):
            hidden: Tensor = self._backbone(**inputs, use_cache=False).last_hidden_state[0]
        self._hidden.index_copy_(0, slots, hidden)
        # A row's largest magnitude is NaN if any is. Padding holds garbage.
        return ((hidden.abs().amax(-1) < torch.inf) | (slots == self.pools.slots)).all()

    def _sample(self, tokens: int, longest: int, seed: int) -> Feed:
        tokens = min(tokens, self.pools.sliding_slots or self.pools.slots)
        return sample_feed(tokens, longest, self.pools.rows, self.vocab_size, seed)

    def _stance(self, stance: str = "eager_on_recompile") -> Any:
        """How compiled layers run. They never recompile: that would stall every stream, for code
        that start-up has not compared."""
        return nullcontext() if self.backend.compiler is None else torch.compiler.set_stance(stance)

    def _record_graphs(self) -> None:
        """Capture a CUDA graph for each bucket, and check its replay on another feed."""
        if self.backend.graphs is None:
            return
        graphs = self.backend.graphs()
        with self._stance():
            for bucket in buckets_within(self.pools.slots):
                for longest in (min(bucket, self.pools.window), 1):  # prompts, then decoding
                    prepared = self._prepare(self._sample(bucket, longest, seed=0), bucket)
                    if prepared.arrays not in graphs:
                        graphs.record(prepared.arrays, prepared.run)
                        self._check_replay(graphs, self._sample(bucket, longest, seed=1), bucket)
        self._graphs = graphs

    def _check_replay(self, graphs: Graphs, feed: Feed, bucket: int) -> None:
        prepared = self._prepare(feed, bucket)
        graphs.replay(prepared.arrays)
        replayed = self._hidden[: len(feed.tokens)].to(torch.float32, copy=True)
        self._run_without_graph(prepared)
        expected = self._hidden[: len(feed.tokens)].float()
        # The same kernels ran, but some add their terms in any order.
        noise = 4 * torch.finfo(self.dtype).eps * expected.abs().mean()
        if not (replayed - expected).abs().mean() <= noise:
            raise UnsupportedModelError(f"the graph for {bucket} tokens computes something else")


def _slot_bytes(layer: Layer) -> int:
    return layer.keys[0].nbytes + (0 if layer.values is layer.keys else layer.values[0].nbytes)
