"""Adapters where PyTorch runs the layers: those get a hook for a pass that has any.

It multiplies by the factors of all of them at once, and between the two products each token keeps
only its own adapter's columns. A layer that an adapter replaces is computed once more, and each
token keeps its own result. Nothing is read from the device.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from logprobe_workers.checkpoints.packing.tensor import plain
from logprobe_workers.engine.kernels.interface import Factors
from logprobe_workers.engine.runners.adapter_targets import Target, is_sharded
from logprobe_workers.engine.runners.adapter_weights import Change
from logprobe_workers.engine.runners.runner import context_value
from logprobe_workers.engine.runners.stored_weights import StoredWeight, stored

Hooks = dict[nn.Module, Callable[..., Any]]
# A pass of the model, with the length that its `owners` would have.
Trial = tuple[int, Callable[[], object]]


@dataclass(frozen=True)
class _Hooked:
    """One adapter's change to one layer."""

    factors: Factors | None
    replacement: nn.Module | None


@dataclass(frozen=True)
class _Owners:
    """Which adapter each token of a pass belongs to."""

    numbers: Tensor  # of the adapter for each equal share of a layer's rows; 0 is the base model
    are_pieces: bool = False
    masks: dict[tuple[tuple[int, int], ...], Tensor] = field(default_factory=dict)

    def have(self, number: int) -> Tensor:
        """[shares, 1, 1]"""
        return self.numbers[:, None, None] == number

    def lack(self, ranks: tuple[tuple[int, int], ...]) -> Tensor:
        """[shares, 1, columns], for so many columns of each of these adapters."""
        if ranks not in self.masks:
            columns = [self.have(number).expand(-1, 1, rank) for number, rank in ranks]
            self.masks[ranks] = ~torch.cat(columns, dim=2)
        return self.masks[ranks]


@dataclass(frozen=True)
class _Seen:
    """What a pass shows of a layer that takes its tokens in order."""

    target: Target
    # How many times its output may run through the tokens. A norm's heads may come before them.
    rounds: frozenset[int]


_owners: ContextVar[_Owners | None] = ContextVar("owners", default=None)


class HookedLayers:
    def __init__(self, model: Any, candidates: list[Target], trials: Iterable[Trial]) -> None:
        """Finds the layers that can be adapted: those that every pass calls, with its rows in their
        order. A model may instead read a layer's weight itself, or send it only some tokens. A pass
        is of the backbone or of the head."""
        layers = {model.get_submodule(target.path): target for target in candidates}
        passes: list[dict[nn.Module, list[_Seen | None]]] = []
        for shares, run in trials:
            passes.append({})
            hooks: Hooks = {layer: partial(_note, passes[-1], x) for layer, x in layers.items()}
            with applied(hooks, torch.empty(shares, device=model.device)):
                run()
        passes = [calls for calls in passes if calls]
        self.called = {layer for calls in passes for layer in calls}
        self._layers: dict[Target, tuple[nn.Module, int]] = {}
        are_of_head = [any(layers[layer].is_in_head for layer in calls) for calls in passes]
        for layer, target in layers.items():
            own = compress(passes, (is_head == target.is_in_head for is_head in are_of_head))
            seen = [call for calls in own for call in calls.get(layer, [None])]
            if seen and len(fitting := [call for call in seen if call is not None]) == len(seen):
                rounds = frozenset.intersection(*(call.rounds for call in fitting))
                if len(rounds) == 1:
                    self._layers[fitting[0].target] = layer, min(rounds)
        self.targets = list(self._layers)

    def weight_rows(self, target: Target, rows: slice) -> Tensor:
        layer = self._layers[target][0]
        weight: Any = layer.weight
        weight = stored(getattr(weight, "_local_tensor", weight)).detach()
        return plain((weight.T if isinstance(layer, Conv1D) else weight)[rows]).float()

    def lay_out(self, changes: Mapping[Target, Change]) -> dict[Target, _Hooked]:
        return {
            target: _Hooked(change.factors, _with_parameters(self._layers[target][0], change))
            for target, change in changes.items()
        }

    def hooks(self, adapters: Mapping[int, Mapping[Target, _Hooked]], in_head: bool) -> Hooks:
        """The hooks that apply these adapters to the head, or else to the backbone."""
        present: dict[Target, dict[int, _Hooked]] = {}
        for number, changes in adapters.items():
            for target, change in changes.items():
                if target.is_in_head == in_head:
                    present.setdefault(target, {})[number] = change
        return {
            self._layers[target][0]: partial(_adapt, target, self._layers[target][1], changes)
            for target, changes in present.items()
        }


@contextmanager
def applied(hooks: Hooks, owners: Tensor) -> Iterator[None]:
    """A context for one pass. `owners` has each token's adapter, or one for all."""
    with ExitStack() as cleanup, context_value(_owners, _Owners(owners)):
        for layer, hook in hooks.items():
            cleanup.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield


@contextmanager
def in_pieces(places: Tensor) -> Iterator[None]:
    """A context for layers that take the pass's tokens as a batch of [pieces, tokens]."""
    owners = _owners.get()
    with context_value(_owners, owners and _Owners(owners.numbers[places[:, 0]], are_pieces=True)):
        yield


def _with_parameters(layer: nn.Module, change: Change) -> nn.Module | None:
    if not change.parameters:
        return None
    replacement = copy.copy(layer)
    own = {
        name: values if values.dtype == torch.float32 else StoredWeight(values)
        for name, values in change.parameters.items()
    }
    vars(replacement)["_parameters"] = layer._parameters | own
    return replacement


def _adapt(
    target: Target,
    rounds: int,
    changes: Mapping[int, _Hooked],
    layer: nn.Module,
    inputs: Any,
    named: Any,
    output: Tensor,
) -> Tensor:
    owners = _owners.get()
    assert owners is not None
    shape, by_share = output.shape, (rounds, len(owners.numbers), -1, output.shape[-1])
    for number, change in changes.items():
        if change.replacement is not None:
            # Not through the module, whose hooks and tensor-parallel `forward` the copy shares.
            own = type(layer).forward(change.replacement, *inputs, **named).reshape(by_share)
            output = torch.where(owners.have(number), own, output.reshape(by_share))
    factors = {number: x.factors for number, x in changes.items() if x.factors is not None}
    if factors:
        output = _add_products(target, layer, factors, inputs[0], output, owners).view(by_share)
    for number, each in factors.items():
        if each.gains is not None:
            bias = _bias(changes[number].replacement or layer, target)
            output = torch.where(owners.have(number), (output - bias) * each.gains + bias, output)
    return output.view(shape)


def _bias(layer: nn.Module, target: Target) -> Any:
    bias: Any = getattr(layer, "bias", None)
    if is_sharded(bias):
        return bias.to_local() if target.splits_outputs else bias.full_tensor()
    return 0 if bias is None else bias


def _add_products(
    target: Target,
    layer: nn.Module,
    factors: Mapping[int, Factors],
    inputs: Tensor,
    output: Tensor,
    owners: _Owners,
) -> Tensor:
    downs, up = [x.down for x in factors.values()], _joined([x.up for x in factors.values()], 1)
    if target.kind == "embedding":
        low_rank = _joined([down.T[inputs.flatten()] for down in downs], 1).contiguous()
        low_rank *= getattr(layer, "embed_scale", 1)
    else:
        low_rank = inputs.reshape(-1, inputs.shape[-1]) @ _joined(downs, 0).T  # [rows, ranks]
    if target.splits_inputs:
        torch.distributed.all_reduce(low_rank)
    mask = owners.lack(tuple(zip(factors, map(len, downs), strict=True)))
    # Not a product: another adapter's overflow must not become this token's NaN.
    low_rank.view(len(mask), -1, up.shape[1]).masked_fill_(mask, 0)
    return output.reshape(-1, len(up)).addmm_(low_rank, up.T)


def _note(
    calls: dict[nn.Module, list[_Seen | None]],
    target: Target,
    layer: nn.Module,
    inputs: Any,
    _named: Any,
    output: Any,
) -> None:
    is_usual = inputs and type(inputs[0]) is type(output) is Tensor
    fits = is_usual and ".experts." not in target.path
    calls.setdefault(layer, []).append(_seen(target, layer, inputs[0], output) if fits else None)


def _seen(target: Target, layer: nn.Module, inputs: Tensor, output: Tensor) -> _Seen | None:
    owners = _owners.get()
    assert owners is not None
    shares, leading = len(owners.numbers), list(output.shape[:-1])
    if target.kind == "norm":
        if owners.are_pieces or shares == 1:  # a mixer may join the axes after the pieces
            return _Seen(target, frozenset([1])) if leading[0] % shares == 0 else None
        axes = [axis for axis, length in enumerate(leading) if length == shares]
        return _Seen(target, frozenset(prod(leading[:axis]) for axis in axes))
    if owners.are_pieces:
        is_in_order = leading[:1] == [shares]
    else:
        is_in_order = shares == 1 or leading in ([shares], [1, shares])
    width = target.inputs if target.kind == "embedding" else inputs.shape[-1]
    local = target.as_seen(width, output.shape[-1])
    fits = is_in_order and (local == target or is_sharded(getattr(layer, "weight", None)))
    return _Seen(local, frozenset([1])) if fits else None


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
