"""Runs all of a step's tokens as one row through transformers' own model classes.

`forward` only launches: nothing in it reads a value from the device.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workers.engine.batch import Feed
from workers.engine.kernels.interface import Array, Attention, Backend, Graphs
from workers.engine.kernels.slot_table import SlotTable
from workers.engine.runners import compiling, joining
from workers.engine.runners.architecture import freeze_rope
from workers.engine.runners.graphs import bucket_for, buckets_within, sample_feed
from workers.engine.runners.output_head import OutputHead, backbone_of
from workers.engine.runners.packed_attention import adopt, attending
from workers.engine.runners.runner import GraphError, UnsupportedModelError

_COMPILED_FOR = 96  # tokens; the code serves any number above 1


class PackedRunner:
    kind = "packed"
    reason = "it matches eager transformers at start-up"
    whole_prompts = False
    shares_prefixes = True

    @torch.inference_mode()
    def __init__(self, model: Any, window: int, backend: Backend) -> None:
        self.backend = backend
        self.dtype: torch.dtype = model.dtype
        self._model, self._window = model, window
        self._backbone = backbone_of(model)
        self._head = OutputHead(model)
        self._graphs: Graphs | None = None
        freeze_rope(model)
        self.layers, self._hidden = adopt(model, window)  # [slots, hidden]
        self.vocab_size: int = self._head(self._hidden).shape[1]

    @property
    def bytes_per_slot(self) -> int:
        pools = [pool for layer in self.layers for pool in (layer.keys, layer.values)]
        return sum(pool[0].nbytes for pool in [*pools, self._hidden])

    @torch.inference_mode()
    def use(self, backend: Backend) -> None:
        """Also after the model's layers have been replaced. It needs an allocated pool."""
        self.backend, self._graphs, self._head = backend, None, OutputHead(self._model)
        compiling.restore_layers(self._backbone)
        joining.separate_projections(self._backbone)
        if backend.joins_projections:
            joining.join_projections(self._backbone)
        if backend.compiler is not None:
            compiling.compile_layers(self._backbone, backend.compiler)
            tokens = min(self.capacity, _COMPILED_FOR)
            feed = sample_feed(tokens, self._window, self.table.rows, self.vocab_size, seed=0)
            with compiling.compiling_now():
                self._run_directly(*self._prepare(feed, None))
        self._record_graphs()

    @torch.inference_mode()
    def allocate(self, capacity: int, rows: int) -> None:
        def resized(pool: Tensor) -> Tensor:
            # Writing it now makes the kernel hand the pages over, which would otherwise slow steps.
            return pool.new_zeros((capacity + 1, *pool.shape[1:]))  # the last slot takes padding

        self._graphs, self.capacity = None, capacity
        self.layers = [
            replace(layer, keys=resized(layer.keys), values=resized(layer.values))
            for layer in self.layers
        ]
        self._hidden = resized(self._hidden)
        self.table = SlotTable(capacity, rows, self._window, self.backend.device)
        try:
            self._record_graphs()  # they hold the pools' addresses
        except Exception as error:
            raise GraphError from error

    def forward(self, feed: Feed) -> Tensor | None:
        self.table.catch_up(feed, self.backend.transfer.upload)
        if not len(feed.tokens):
            return None
        padded = None if self._graphs is None else bucket_for(len(feed.tokens))
        attention, arrays = self._prepare(feed, padded)
        if self._graphs is not None and padded is not None and arrays in self._graphs:
            return self._graphs.replay(arrays)
        with self._as_compiled():
            return self._run_directly(attention, arrays)

    def logits(self, slots: Tensor) -> Tensor:
        return self._head(self._hidden.index_select(0, slots))

    def _prepare(self, feed: Feed, padded: int | None) -> tuple[Attention, list[Array]]:
        self.table.note(feed)
        columns = [feed.tokens, feed.token_rows, feed.positions, feed.slots]
        if padded is not None:
            whole = np.array([0, self.table.rows, 0, self.capacity])[:, None].repeat(padded, axis=1)
            whole[:, : len(feed.tokens)] = columns
            columns = list(whole)
        attention = self.backend.attention(feed, self.table, self.layers, padded)
        return attention, [*columns, *attention.arrays]

    def _run_directly(self, attention: Attention, arrays: list[Array]) -> Tensor:
        return self._run(attention, self.backend.transfer.upload(arrays))

    def _run(self, attention: Attention, inputs: list[Tensor]) -> Tensor:
        tokens, rows, positions, slots = inputs[:4]
        ids = self.table.append(tokens, rows, positions, slots)[None]
        with attending(attention, self.layers, inputs[3:]):
            output = self._backbone(input_ids=ids, position_ids=positions[None], use_cache=False)
        hidden: Tensor = output.last_hidden_state[0]
        self._hidden.index_copy_(0, slots, hidden)
        # A row's largest magnitude is NaN if any is. Padding holds garbage.
        return ((hidden.abs().amax(-1) < torch.inf) | (slots == self.capacity)).all()

    def _as_compiled(self) -> Any:
        return nullcontext() if self.backend.compiler is None else compiling.never_compiling()

    def _record_graphs(self) -> None:
        """Each is recorded on one feed, and must then do for another what the same work does."""
        if self.backend.graphs is None:
            return
        graphs = self.backend.graphs()
        with self._as_compiled():
            for bucket in buckets_within(self.capacity):
                for longest in (min(bucket, self._window), 1):  # prompts, then decoding
                    shape = min(bucket, self.capacity), longest, self.table.rows, self.vocab_size
                    attention, arrays = self._prepare(sample_feed(*shape, seed=0), bucket)
                    if arrays not in graphs:
                        graphs.record(arrays, partial(self._run, attention))
                        self._check_replay(graphs, sample_feed(*shape, seed=1), bucket)
        self._graphs = graphs

    def _check_replay(self, graphs: Graphs, feed: Feed, bucket: int) -> None:
        attention, arrays = self._prepare(feed, bucket)
        graphs.replay(arrays)
        replayed = self._hidden[: len(feed.tokens)].to(torch.float32, copy=True)
        self._run_directly(attention, arrays)
        expected = self._hidden[: len(feed.tokens)].float()
        # The same kernels ran, but some add their terms in any order.
        noise = 4 * torch.finfo(self.dtype).eps * expected.abs().mean()
        if not (replayed - expected).abs().mean() <= noise:
            raise UnsupportedModelError(f"the graph for {bucket} tokens computes something else")
