"""Runs all of a step's tokens as one row through the model's layers.

`forward` only launches: nothing in it reads a value from the device.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.kernels.interface import (
    Array,
    Backend,
    Executor,
    Graphs,
    ImageRows,
    Layer,
)
from logprobe_workers.engine.kernels.program import Program
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.pools import Costs, Pools, Traits
from logprobe_workers.engine.runners import long_rope
from logprobe_workers.engine.runners.adapters import Adapters
from logprobe_workers.engine.runners.architecture import freeze_rope, rope_switch
from logprobe_workers.engine.runners.eager_layers import EagerLayers
from logprobe_workers.engine.runners.graphs import bucket_for, buckets_within, sample_feed
from logprobe_workers.engine.runners.image_inputs import ImageInputs
from logprobe_workers.engine.runners.live_weights import LiveWeights, deriving_from
from logprobe_workers.engine.runners.packed_attention import install_attention
from logprobe_workers.engine.runners.routing import Routing
from logprobe_workers.engine.runners.runner import GraphError, Project, Step, UnsupportedModelError
from logprobe_workers.engine.runners.traced_layers import TracedLayers
from logprobe_workers.machine import release_free_memory
from logprobe_workers.messages.images import NO_VISION_TOWER


@dataclass(frozen=True)
class _Pass:
    arrays: list[Array]
    run: Callable[[list[Tensor]], Tensor]  # on those arrays, or for a graph on others like them


class PackedRunner:
    kind = "packed"
    reason = "it matches eager transformers at start-up"
    varies_because: str | None = None
    recomputed_tokens = 0

    @torch.inference_mode()
    def __init__(
        self, model: Any, window: int, backend: Backend, weights: LiveWeights | None = None
    ) -> None:
        self.backend, self.weights = backend, weights
        self.adapters = Adapters(model)
        self._graphs: Graphs | None = None
        self._compile_error: Exception | None = None
        self._sliding_table: SlotTable | None = None
        self._routing, self._images = Routing(model), ImageInputs(model)
        self.cannot_see_because = None if self._images.levels else NO_VISION_TOWER
        if (switch := rope_switch(model.config.get_text_config(), window)) is None:
            freeze_rope(model)
        else:
            long_rope.precompute(model, switch, window)
        self.layers, hidden = install_attention(model, window)
        self._hidden = pad(hidden, (0, self._routing.width))  # [slots, hidden + routed experts]
        self.layers = [_with_pools(layer, 0, backend.precision) for layer in self.layers]
        eager = EagerLayers(model, self.layers, hidden, self.adapters, self._routing, self._images)
        self._model_layers: EagerLayers | TracedLayers = eager
        if not (self.layers or eager.state_bytes):
            raise UnsupportedModelError("it does not use transformers' attention interface")
        # A sequence resumes by one kind of history only.
        spans = [layer.rule.window or 0 for layer in self.layers if not eager.state_bytes]
        self.traits = Traits(rope_switch=switch, sliding_window=max(spans, default=0))
        self.vocab_size: int = eager.output_head(backend)(hidden).shape[1]

    @property
    def costs(self) -> Costs:
        sliding = sum(_slot_bytes(layer) for layer in self.layers if self._is_sliding(layer))
        full = sum(map(_slot_bytes, self.layers)) - sliding
        in_float32 = full if self.backend.precision == torch.float32 else 0
        state = self._model_layers.state_bytes
        return Costs(self._hidden[0].nbytes + full, sliding, state, in_float32)

    def trace(self) -> tuple[Program, ...]:
        """Returns the programs, unless an executor has them. Raises if the model cannot be traced.
        It changes nothing that the runner computes."""
        if not isinstance(self._model_layers, EagerLayers):
            return ()
        with deriving_from(self.weights):
            return self._model_layers.programs()

    @torch.inference_mode()
    def use(self, backend: Backend) -> None:
        """Switch to a backend, and empty the pools. The first one with an executor takes the
        model's weights, so every later one must have it too."""
        self.backend = backend
        if backend.executor is not None and isinstance(self._model_layers, EagerLayers):
            self._model_layers = self._compiled(self._model_layers, backend.executor())
        self._make_pools(self.pools)
        self._record_graphs(for_adapters=False)  # start-up's checks have none

    @torch.inference_mode()
    def allocate(self, pools: Pools) -> None:
        self._make_pools(pools)
        try:
            # They hold the pools' addresses.
            self._record_graphs(for_adapters=isinstance(self._model_layers, TracedLayers))
        except Exception as error:
            raise GraphError from error

    def forward(self, feed: Feed) -> Tensor | None:
        for table, part, _ in self._groups(feed):
            table.catch_up(part, self.backend.transfer.upload)
        if not len(feed.tokens):
            return None
        if feed.adapters is not None and not feed.adapters.any():
            feed = replace(feed, adapters=None)
        padded = bucket_for(len(feed.tokens))
        # An image's tokens have no graphs, which would double those recorded at start-up.
        is_text = feed.features is None and feed.last_visible is None
        if self._graphs is not None and padded is not None and is_text:
            prepared = self._prepare(feed, padded)
            if prepared.arrays in self._graphs:
                return self._graphs.replay(prepared.arrays)
        return self._run_without_graph(self._prepare(feed, None))

    def logits(self, slots: Tensor, adapters: Array | None = None) -> Tensor:
        return self._model_layers.output_head(self.backend, adapters)(self.hidden_states(slots))

    def hidden_states(self, slots: Tensor) -> Tensor:
        return self._routing.hidden_states(self._hidden, slots)

    def routed_experts(self, slots: Tensor) -> Tensor:
        return self._routing.routed_experts(self._hidden, slots)

    def output_head(self, adapter: int = 0) -> Project:
        return self._model_layers.output_head(self.backend, np.array([adapter]))

    def write_weights(self, tensors: Iterable[tuple[list[str], Tensor]]) -> None:
        assert self.weights is not None
        with self.adapters.changing_base():
            self.weights.write(tensors)

    def survey(self, feeds: list[Feed]) -> None:
        def run(feed: Feed) -> None:
            self.table.catch_up(feed, self.backend.transfer.upload)
            self._run_without_graph(self._prepare(feed, None))

        if isinstance(self._model_layers, EagerLayers):  # a trace has told the adapters already
            trials = ((len(feed.tokens), partial(run, feed)) for feed in feeds)
            hidden = self.hidden_states(self.table.tokens.new_zeros(1))
            self.adapters.survey(trials, self.output_head(), hidden)

    def _compiled(self, eager: EagerLayers, executor: Executor) -> TracedLayers:
        if self._compile_error is not None:  # the weights went with the first attempt
            raise self._compile_error
        release_free_memory()  # the eager passes' temporaries, before any weight is held twice
        try:
            joins = self.backend.joins_projections
            self.trace()
            programs = eager.give_up_weights()
            return TracedLayers(programs, executor, joins, self.adapters, self.weights)
        except Exception as error:
            self._compile_error = error
            raise

    def _make_pools(self, pools: Pools) -> None:
        def slots(layer: Layer) -> int:
            return (pools.sliding_slots if self._is_sliding(layer) else 0) or pools.slots

        self._graphs, self._sliding_table, self.pools = None, None, pools
        self.layers = [_with_pools(x, slots(x), self.backend.precision) for x in self.layers]
        self._hidden = _pool(self._hidden, pools.slots, torch.float32)
        shape = pools.rows, pools.window, self.backend.device
        self.table = SlotTable(pools.slots, *shape)
        if pools.sliding_slots:
            self._sliding_table = SlotTable(pools.sliding_slots, *shape, self.traits.sliding_window)
        self._model_layers.allocate(pools.states)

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
        attention metadata; any position ids that differ; the places of images' tokens; and what
        adapters and recurrent layers need."""

        def column(values: Array, padding: int = 0) -> Array:
            if padded is None:
                return values
            return np.concatenate(
                [values, np.full((padded - len(values), *values.shape[1:]), padding)]
            )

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
        if (position_ids := self._position_ids(feed)) is not None:
            position_ids_at = len(arrays)
            arrays.append(column(position_ids))
        features, places_at = feed.features, len(arrays)
        if features is not None:
            assert features.values.shape[1] == self._images.levels
            arrays.append(features.places)
        numbers = None if feed.adapters is None else column(feed.adapters.repeat(feed.counts))
        first_of_adapters = len(arrays)
        arrays += [] if numbers is None else self._model_layers.adapter_arrays(numbers)
        adapters, states = slice(first_of_adapters, len(arrays)), slice(len(arrays), None)
        arrays += self._model_layers.state_arrays(feed, padded)

        def run(inputs: list[Tensor]) -> Tensor:
            tokens, rows, positions = inputs[:3]
            [ids, *_] = [table.append(tokens, rows, positions, inputs[at]) for table, at in tables]
            calls = [(attended[x][0], x, inputs[attended[x][1]]) for x in self.layers]
            images = None if features is None else ImageRows(inputs[places_at], features.values)
            step = Step(calls, inputs[states], numbers, inputs[adapters], images)
            hidden = self._model_layers.run(ids, inputs[position_ids_at], step, self.backend)
            self._hidden.index_copy_(0, inputs[3], hidden)
            # A row's largest magnitude is NaN if any is. Padding holds garbage.
            return ((hidden.abs().amax(-1) < torch.inf) | (inputs[3] == self.pools.slots)).all()

        return _Pass(arrays, run)

    def _position_ids(self, feed: Feed) -> Array | None:
        """What the model's RoPE takes, unless that is always the tokens' positions. With three
        axes, text before and after an image has one shape, and so replays the same graphs."""
        if self._images.rope_axes > 1:
            given = feed.rope_positions
            return feed.positions[:, None].repeat(3, axis=1) if given is None else given.T
        if (switch := self.traits.rope_switch) is None:
            return None
        is_long = 0 if feed.is_long is None else feed.is_long.repeat(feed.counts)
        return feed.positions + switch * is_long

    def _run_without_graph(self, prepared: _Pass) -> Tensor:
        return prepared.run(self.backend.transfer.upload(prepared.arrays))

    def _sample(self, tokens: int, longest: int, is_adapted: bool, seed: int) -> Feed:
        tokens = min(tokens, self.pools.sliding_slots or self.pools.slots)
        feed = sample_feed(tokens, longest, self.pools.rows, self.vocab_size, seed)
        return replace(feed, adapters=0 * feed.rows) if is_adapted else feed

    def _record_graphs(self, for_adapters: bool) -> None:
        """Capture CUDA graphs for each bucket, and check their replays on another feed. A program's
        graph for steps with adapters finds those through its inputs, so it serves any of them."""
        if self.backend.graphs is None:
            return
        if isinstance(self._model_layers, EagerLayers) and self._model_layers.state_bytes:
            raise UnsupportedModelError("PyTorch batches its recurrent layers anew in every step")
        graphs = self.backend.graphs()
        adapted = (True, False) if for_adapters else (False,)
        for bucket, is_adapted in product(buckets_within(self.pools.slots), adapted):
            for longest in (min(bucket, self.pools.window), 1):  # prompts, then decoding
                sample = partial(self._sample, bucket, longest, is_adapted)
                prepared = self._prepare(sample(seed=0), bucket)
                if prepared.arrays not in graphs:
                    graphs.record(prepared.arrays, prepared.run)
                    self._check_replay(graphs, sample(seed=1), bucket)
        self._graphs = graphs

    def _check_replay(self, graphs: Graphs, feed: Feed, bucket: int) -> None:
        prepared = self._prepare(feed, bucket)
        graphs.replay(prepared.arrays)
        slots = torch.arange(len(feed.tokens), device=self.backend.device)
        replayed = self.hidden_states(slots)
        self._run_without_graph(prepared)
        expected = self.hidden_states(slots)
        # The same kernels ran, but some of PyTorch's add their terms in any order.
        noise = 4 * torch.finfo(self.backend.precision).eps * expected.abs().mean()
        if not (replayed - expected).abs().mean() <= noise:
            raise UnsupportedModelError(f"the graph for {bucket} tokens computes something else")


def _pool(like: Tensor, slots: int, dtype: torch.dtype) -> Tensor:
    # Writing it now makes the kernel hand the pages over, which would otherwise slow steps.
    return like.new_zeros((slots + 1, *like.shape[1:]), dtype=dtype)  # the last slot takes padding


def _with_pools(layer: Layer, slots: int, dtype: torch.dtype) -> Layer:
    keys = _pool(layer.keys, slots, dtype)
    values = keys if layer.values is layer.keys else _pool(layer.values, slots, dtype)
    return replace(layer, keys=keys, values=values)


def _slot_bytes(layer: Layer) -> int:
    return layer.keys[0].nbytes + (0 if layer.values is layer.keys else layer.values[0].nbytes)
