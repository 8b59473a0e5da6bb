"""Runs one sequence at a time through the model's own forward, for whatever cannot be packed.

A slot holds only the final hidden state. The model's own cache of a sequence is kept for one step,
which is all that a running generation needs; any other segment is computed from its beginning.
"""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import Feed, Segment
from logprobe_workers.engine.kernels.interface import Array, Backend
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.pools import Costs, Pools, Traits
from logprobe_workers.engine.runners import adapter_hooks
from logprobe_workers.engine.runners.adapters import Adapters
from logprobe_workers.engine.runners.architecture import rope_switch
from logprobe_workers.engine.runners.live_weights import LiveWeights
from logprobe_workers.engine.runners.output_head import OutputHead, backbone_of
from logprobe_workers.engine.runners.routing import Routing
from logprobe_workers.engine.runners.runner import Project
from logprobe_workers.engine.runners.stored_weights import call_with_products, multiplying_with
from logprobe_workers.messages.jobs import Ids

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# A cache is measured at this length. Recurrent states do not grow, so shorter ones cost as much.
_MEASURED_TOKENS = 24


@dataclass
class _Pass:
    segment: Segment
    tokens: Ids  # its context's too
    cache: Any
    adapter: int


class PlainRunner:
    kind = "plain"
    reason = ""
    varies_because: str | None = None
    cannot_see_because: str | None = "it needs the plain runner, which takes no images"
    recomputed_tokens = 0

    @torch.inference_mode()
    def __init__(
        self,
        model: Any,
        window: int,
        backend: Backend,
        weights: LiveWeights | None = None,
        *,
        keeps_caches: bool = True,
    ) -> None:
        self.backend, self.weights = backend, weights
        self.adapters = Adapters(model)
        self._backbone = backbone_of(model)
        self._head = OutputHead(model)
        self._routing = Routing(model)
        self._rope_switch = rope_switch(model.config.get_text_config(), window)
        # Not every cache can take several tokens at once.
        self.traits = Traits(whole_prompts=True, shares_prefixes=self._rope_switch is None)
        parameters = inspect.signature(model.forward).parameters
        names = [name for name in _CACHE_NAMES if name in parameters]
        self._cache_name = names[0] if keeps_caches and names else None
        self._takes_positions = "position_ids" in parameters
        self._caches: dict[tuple[int, bytes, int], Any] = {}
        self._least_cost = min(_MEASURED_TOKENS, window)
        self._hidden, cache = self._run(np.zeros(self._least_cost, np.int64), None, keep=True)
        cache_bytes = _tensor_bytes(cache, set()) // self._least_cost
        self.costs = Costs(self._hidden[0].nbytes + cache_bytes)
        first = torch.arange(1, device=backend.device)
        self.vocab_size: int = self._head(self.hidden_states(first)).shape[1]

    def use(self, backend: Backend) -> None:
        self.backend = backend

    @torch.inference_mode()
    def allocate(self, pools: Pools) -> None:
        self._hidden = self._hidden.new_empty((pools.slots, *self._hidden.shape[1:]))
        self.table = SlotTable(pools.slots, pools.rows, pools.window, self.backend.device)
        self._caches = {}
        self.pools = pools

    def forward(self, feed: Feed) -> Tensor | None:
        upload = self.backend.transfer.upload
        self.table.catch_up(feed, upload)
        if not len(feed.tokens):
            return None
        self.table.note(feed)
        self.table.append(*upload([feed.tokens, feed.token_rows, feed.positions, feed.slots]))
        adapters = [0] * len(feed.rows) if feed.adapters is None else feed.adapters.tolist()
        passes = list(map(self._pass, self.table.segments(feed), adapters))
        self._caches = {}
        # The caches together may hold as many tokens as the pool. Running generations come first.
        passes.sort(key=lambda run: run.cache is None)
        room, finite = self.pools.slots, []
        for run in passes:
            segment, cost = run.segment, max(len(run.tokens), self._least_cost)
            with self._with_adapter(run.adapter):
                hidden, cache = self._run(run.tokens, run.cache, keep=cost <= room)
            run.cache = None
            if cost <= room and cache is not None:
                self._caches[_key(segment, run.tokens, run.adapter)] = cache
                room -= cost
            self.recomputed_tokens += len(hidden) - segment.new_count
            hidden = hidden[-segment.new_count :]
            self._hidden.index_copy_(0, upload([segment.slots[segment.start :]])[0], hidden)
            finite.append(hidden.isfinite().all())
        return torch.stack(finite).all()

    def logits(self, slots: Tensor, adapters: Array | None = None) -> Tensor:
        return self._head_for(adapters)(self.hidden_states(slots))

    def hidden_states(self, slots: Tensor) -> Tensor:
        return self._routing.hidden_states(self._hidden, slots)

    def routed_experts(self, slots: Tensor) -> Tensor:
        return self._routing.routed_experts(self._hidden, slots)

    def output_head(self, adapter: int = 0) -> Project:
        return self._head_for(np.array([adapter]))

    def write_weights(self, tensors: Iterable[tuple[list[str], Tensor]]) -> None:
        assert self.weights is not None
        self._caches = {}
        with self.adapters.changing_base():
            self.weights.write(tensors)

    def survey(self, feeds: list[Feed]) -> None:
        trials = ((1, partial(self.forward, feed)) for feed in feeds)
        hidden = self.hidden_states(self._hidden.new_zeros(1, dtype=torch.int64))
        self.adapters.survey(trials, self.output_head(), hidden)

    def _head_for(self, adapters: Array | None) -> Project:
        head = partial(call_with_products, self.backend, self._head)
        return self.adapters.hooked_head(head, self.backend, adapters)

    def _with_adapter(self, number: int) -> Any:
        if not number:
            return nullcontext()
        owners = torch.full((1,), number, device=self.backend.device)
        return adapter_hooks.applied(self.adapters.hooks(np.array([number])), owners)

    def _pass(self, segment: Segment, adapter: int) -> _Pass:
        tokens = self.table.tokens[torch.from_numpy(segment.slots)].cpu().numpy()
        # At the switch, all that the cache holds was rotated by the other frequencies.
        if segment.new_count > 1 or segment.start in (0, self._rope_switch):
            return _Pass(segment, tokens, None, adapter)
        cache = self._caches.pop(_key(segment, tokens[:-1], adapter), None)
        return _Pass(segment, tokens, cache, adapter)

    def _run(self, tokens: Ids, cache: Any, keep: bool) -> tuple[Tensor, Any]:
        """The hidden states of all tokens (with a cache, of the last), and the new cache."""
        name, start = self._cache_name, 0
        arguments: dict[str, Any] = {"use_cache": name is not None and (keep or cache is not None)}
        if name is not None and cache is not None:
            arguments[name], start = cache, len(tokens) - 1
            if self._takes_positions:  # as `generate` does: some hybrids cannot count their own
                arguments["position_ids"] = torch.tensor([[start]], device=self.backend.device)
        ids = torch.tensor(tokens[None, start:], device=self.backend.device)
        with multiplying_with(self.backend), self._routing.watching() as append_routes:
            output = self._backbone(input_ids=ids, **arguments)
        return append_routes(output[0][0]), None if name is None else getattr(output, name, None)


def _key(segment: Segment, tokens: Ids, adapter: int) -> tuple[int, bytes, int]:
    # A slot may have been evicted and given to another token since.
    return int(segment.slots[len(tokens) - 1]), tokens.tobytes(), adapter


def _tensor_bytes(value: Any, seen: set[int]) -> int:
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return sum(_tensor_bytes(part, seen) for part in value)
