"""Recurrent and convolutional layers in a packed pass that PyTorch runs, by the model's own code.

Each such mixer gets the pass's tokens in pieces, which begin and end where a state is read or
saved. Pieces of one length that do not wait for each other go as one batch, as all decoding does.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logprobe_workers.engine.batch import NO_STATE, Feed
from logprobe_workers.engine.kernels.interface import Array
from logprobe_workers.engine.runners.adapter_hooks import in_pieces
from logprobe_workers.engine.runners.runner import context_value

_Key = tuple[str, int]  # the kind of a state, and its number in the mixer
_TRIED_TOKENS = 8

_inputs: ContextVar[list[Tensor] | None] = ContextVar("pieces", default=None)
_is_decoding: ContextVar[bool] = ContextVar("decoding", default=False)


@dataclass
class _Cache:
    """The part of transformers' `Cache` that a mixer uses, for one batch of pieces."""

    states: dict[_Key, Tensor] = field(default_factory=dict)
    stepped: int = 0  # last tokens that the mixer is to take one at a time

    def get_conv_state(self, _: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("conv", state_idx))

    def get_recurrent_state(self, _: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("recurrent", state_idx))

    def update_conv_state(
        self, new: Tensor, _: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        if (past := self.get_conv_state(0, state_idx)) is None:
            past = new.new_zeros((*new.shape[:-1], conv_kernel_size))
        whole = torch.cat([past, new], dim=-1)
        self.states["conv", state_idx] = whole[..., -conv_kernel_size:]
        return whole

    def update_recurrent_state(
        self, new: Tensor | list[Tensor], _: int, state_idx: int = 0
    ) -> Tensor:
        last = self.states["recurrent", state_idx] = new[-1] if isinstance(new, list) else new
        return last

    def get_recurrent_states_to_keep(self, _: int) -> int:
        return self.stepped

    def is_recording_past(self, _: int) -> bool:
        return False

    def increase_count(self, *_: int) -> None:
        """Does nothing: only a whole model reads the count of tokens."""


class _Mixer:
    def __init__(self, module: nn.Module, sample: Tensor) -> None:
        """`sample` is any input of [1, tokens, hidden]."""
        self._forward: Callable[..., Tensor] = module.forward
        cache = _Cache()
        self._forward(sample, cache=cache)
        if not cache.states:
            raise TypeError(f"{type(module).__name__} keeps no state in its cache")
        self.pools = {key: torch.zeros_like(state) for key, state in cache.states.items()}
        self._steps = not sample.is_meta and self._scan_forgets(sample, cache)

    def _scan_forgets(self, sample: Tensor, cache: _Cache) -> bool:
        """Whether a scan of several tokens ignores the state before them, as Mamba's does."""
        if all(kind != "recurrent" for kind, _ in self.pools):
            return False
        results = []
        for change in (0, 1):
            states = {
                key: state + change * (key[0] == "recurrent") for key, state in cache.states.items()
            }
            results.append(self._forward(sample, cache=_Cache(states)))
        return torch.equal(*results)

    def __call__(self, hidden_states: Tensor, *others: Any, **named: Any) -> Tensor:
        if _is_decoding.get():
            states = {key: pool[:1].clone() for key, pool in self.pools.items()}
            return self._forward(hidden_states, cache=_Cache(states))
        if (inputs := _inputs.get()) is None:
            return self._forward(hidden_states, *others, **named)
        outputs = torch.empty_like(hidden_states[0])
        for places, sources, targets in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True):
            states = {key: pool.index_select(0, sources) for key, pool in self.pools.items()}
            cache = _Cache(states, places.shape[1] * self._steps)
            with in_pieces(places):  # [pieces, tokens, hidden]
                mixed = self._forward(hidden_states[0][places], cache=cache)
            outputs.index_copy_(0, places.flatten(), mixed.flatten(0, 1))
            for key, pool in self.pools.items():
                pool.index_copy_(0, targets, cache.states[key])
        return outputs[None]


class Recurrence:
    """All of a model's mixers. Outside `running` they work as they did."""

    def __init__(self, backbone: nn.Module, hidden: Tensor) -> None:
        """`hidden` is [1, hidden]."""
        values = torch.arange(_TRIED_TOKENS * hidden.shape[1]).sin()
        sample = values.view(1, _TRIED_TOKENS, -1).to(hidden)
        self._mixers: list[_Mixer] = []
        self._count = 0
        for module in mixers_of(backbone):
            self._mixers.append(mixer := _Mixer(module, sample))
            vars(module)["forward"] = mixer

    @property
    def pool_count(self) -> int:
        return sum(len(mixer.pools) for mixer in self._mixers)

    @property
    def state_bytes(self) -> int:
        return sum(pool[0].nbytes for mixer in self._mixers for pool in mixer.pools.values())

    def allocate(self, count: int) -> None:
        """Make `count` states, one of zeros for new sequences, and one for what is not kept."""
        self._count = count
        for mixer in self._mixers:
            pools = mixer.pools.items()
            mixer.pools = {key: pool.new_zeros((count + 2, *pool.shape[1:])) for key, pool in pools}

    def arrays(self, feed: Feed) -> list[Array]:
        """For each batch of pieces in turn: their tokens' places in the feed [pieces, tokens], the
        states that they read, and those that they write."""
        batches: dict[tuple[int, int], list[tuple[int, int, int]]] = defaultdict(list)
        ready_after: dict[int, int] = {}
        for first, length, source, target in _pieces(feed):
            wave = ready_after.get(source, -1) + 1
            if target != NO_STATE:
                ready_after[target] = wave
            batches[wave, length].append((first, source, target))
        arrays: list[Array] = []
        for (_, length), pieces in sorted(batches.items()):
            firsts, sources, targets = np.array(pieces).T
            arrays += [
                firsts[:, None] + np.arange(length),
                np.where(sources == NO_STATE, self._count, sources),
                np.where(targets == NO_STATE, self._count + 1, targets),
            ]
        return arrays


def running(inputs: list[Tensor]) -> Any:
    """A context for one forward pass, given its `Recurrence.arrays` on the device."""
    return context_value(_inputs, inputs)


def decoding() -> Any:
    """A context in which each mixer takes one token that follows others, for tracing."""
    return context_value(_is_decoding, True)


def mixers_of(backbone: nn.Module) -> list[nn.Module]:
    """The recurrent modules. In every family they have a `Conv1d` and a `layer_idx`."""
    return [
        module
        for module in backbone.modules()
        if hasattr(module, "layer_idx") and any(isinstance(c, nn.Conv1d) for c in module.children())
    ]


def _pieces(feed: Feed) -> Iterator[tuple[int, int, int, int]]:
    """Each piece's first place in the feed, its length, and the states before and after."""
    ends = feed.counts.cumsum()
    if feed.states is None:
        sources, saves = np.full(len(ends), NO_STATE), np.full(len(feed.tokens), NO_STATE)
    else:
        sources, saves = feed.states.sources, feed.states.saves
    openings = dict(zip((ends - feed.counts).tolist(), sources.tolist(), strict=True))
    cuts = np.union1d(ends, np.flatnonzero(saves != NO_STATE) + 1)
    first, state = 0, NO_STATE
    for end, target in zip(cuts.tolist(), saves[cuts - 1].tolist(), strict=True):
        yield first, end - first, openings.get(first, state), target
        first, state = end, target
