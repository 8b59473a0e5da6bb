"""LoRA adapters beside the model's own weights, any number of them in one pass.

A traced model's executor applies them itself. Where PyTorch runs the layers, they get a hook for a
pass that has adapters. It multiplies by the factors of all of them at once, and between the two
products each token keeps only its own adapter's columns. So a pass launches as many operations for
ten adapters as for two, and reads nothing from the device.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logprobe_workers.engine.kernels.interface import Executor, Factors
from logprobe_workers.engine.kernels.program import Linear, Program
from logprobe_workers.engine.runners.adapter_weights import (
    Target,
    linear_layers,
    parts_for_media,
    read_factors,
)
from logprobe_workers.engine.runners.allocator import release_free_memory
from logprobe_workers.engine.runners.runner import context_value
from logprobe_workers.messages.adapters import Adapter


@dataclass(frozen=True)
class _Loaded:
    factors: dict[Target, Factors]
    columns: Tensor  # [rank], each the adapter's number


@dataclass(frozen=True)
class _Owners:
    """Which adapter each token of a pass belongs to."""

    numbers: Tensor  # of the adapter for each equal share of a layer's rows; 0 is the base model
    masks: dict[tuple[int, ...], Tensor] = field(default_factory=dict)  # [shares, 1, ranks]
    are_pieces: bool = False


_owners: ContextVar[_Owners | None] = ContextVar("owners", default=None)


class Adapters:
    def __init__(self, model: Any) -> None:
        self._model, self._device = model, model.device
        self._linear_layers = linear_layers(model)
        self._shardings = {
            target.path: (weight.device_mesh, weight.placements)
            for target in self._linear_layers
            if hasattr(weight := model.get_submodule(target.path).weight, "placements")
        }
        self._layers: dict[Target, nn.Module] = {}  # those that can be adapted
        self._for_media: list[str] = []
        self._executor: Executor | None = None
        self._loaded: dict[int, Any] = {}  # each a `_Loaded`, or in the executor's layout

    def load(self, number: int, adapter: Adapter) -> None:
        """Read an adapter's factors onto the device. Any thread may call it."""
        try:
            self._loaded[number] = self._read(number, adapter)
        finally:
            release_free_memory()

    def drop(self, number: int) -> None:
        self._loaded.pop(number, None)
        release_free_memory()

    def packed(self, numbers: Iterable[int]) -> dict[int, Any]:
        """These adapters as the executor has laid them out."""
        return {number: self._loaded[number] for number in sorted(set(numbers) - {0})}

    def follow(self, program: Program, executor: Executor) -> None:
        """Take the layers that can be adapted from a traced backbone."""
        shapes = {
            part.path: (node.matrix.shape[2], part.width)
            for node in program.nodes
            if isinstance(node, Linear)
            for part in node.projections
        }
        self._executor, self._layers = executor, {}
        for target in self._linear_layers:
            if (shape := shapes.get(target.path)) is not None:
                target = _as_seen(target, *shape)
                self._layers[target] = self._model.get_submodule(target.path)
        self._for_media = parts_for_media(self._model, self._layers.values())

    @contextmanager
    def applied(self, numbers: Iterable[int], owners: Tensor) -> Iterator[None]:
        """Apply adapters during one pass. `owners` has each token's adapter, or one for all."""
        present: dict[Target, list[int]] = {}
        for number in sorted(set(numbers) - {0}):
            for target in self._loaded[number].factors:
                present.setdefault(target, []).append(number)
        hooks = {
            self._layers[target]: partial(self._add, target, tuple(users))
            for target, users in present.items()
        }
        with _hooked(hooks), context_value(_owners, _Owners(owners)):
            yield

    def survey(self, passes: Iterable[tuple[int, Callable[[], object]]]) -> None:
        """Find the layers that can be adapted: those that every pass calls, with its rows in their
        order. A model may instead read a layer's weight itself, or send it only some tokens.
        Each pass comes with the length that `applied`'s `owners` would have."""
        candidates = {self._model.get_submodule(x.path): x for x in self._linear_layers}
        called: set[nn.Module] = set()
        for shares, run in passes:
            seen: dict[nn.Module, Target | None] = {}
            hooks = {
                layer: partial(_check_layer, seen, target) for layer, target in candidates.items()
            }
            with (
                _hooked(hooks),
                context_value(_owners, _Owners(torch.empty(shares, device=self._device))),
            ):
                run()
            called |= seen.keys()
            candidates = {layer: target for layer, target in seen.items() if target is not None}
        self._layers = {target: layer for layer, target in candidates.items()}
        self._for_media = parts_for_media(self._model, called)

    def _read(self, number: int, adapter: Adapter) -> Any:
        factors = read_factors(adapter, list(self._layers), self._for_media)
        placed = {target: self._to_device(target, factors.pop(target)) for target in [*factors]}
        if self._executor is not None:
            return self._executor.pack_adapter({key.path: pair for key, pair in placed.items()})
        return _Loaded(placed, torch.full((adapter.rank,), number, device=self._device))

    def _to_device(self, target: Target, factors: Factors) -> Factors:
        down, up = factors.down.to(self._device), factors.up.to(self._device)
        if target.splits_inputs:
            down = _shard(down, *self._shardings[target.path])
        if target.splits_outputs:
            up = _shard(up, *self._shardings[target.path])
        return Factors(down, up)

    def _add(
        self, target: Target, numbers: tuple[int, ...], _: Any, inputs: Any, output: Tensor
    ) -> Tensor:
        owners = _owners.get()
        assert owners is not None
        loaded = [self._loaded[number] for number in numbers]
        if (mask := owners.masks.get(numbers)) is None:
            columns = torch.cat([adapter.columns for adapter in loaded])
            mask = owners.masks[numbers] = owners.numbers[:, None, None] != columns
        down = _joined([adapter.factors[target].down for adapter in loaded], 0)
        up = _joined([adapter.factors[target].up for adapter in loaded], 1)
        low_rank = inputs[0].reshape(-1, down.shape[1]) @ down.T  # [rows, ranks]
        if target.splits_inputs:
            torch.distributed.all_reduce(low_rank)
        # Not a product: another adapter's overflow must not become this token's NaN.
        low_rank.view(len(mask), -1, len(down)).masked_fill_(mask, 0)
        return output.reshape(-1, len(up)).addmm_(low_rank, up.T).view(output.shape)


@contextmanager
def in_pieces(places: Tensor) -> Iterator[None]:
    """A context for layers that take the pass's tokens as a batch of [pieces, tokens]."""
    owners = _owners.get()
    with context_value(_owners, owners and _Owners(owners.numbers[places[:, 0]], are_pieces=True)):
        yield


def _check_layer(
    seen: dict[nn.Module, Target | None], target: Target, layer: Any, inputs: Any, output: Any
) -> None:
    owners = _owners.get()
    assert owners is not None
    shares, fits = len(owners.numbers), seen.get(layer, target) is not None
    seen[layer] = None
    if not (fits and inputs and type(inputs[0]) is type(output) is Tensor):
        return
    *leading, width = inputs[0].shape
    if owners.are_pieces:
        is_in_order = leading[:1] == [shares]
    else:
        is_in_order = shares == 1 or leading in ([shares], [1, shares])
    local = _as_seen(target, width, output.shape[-1])
    is_sharded = hasattr(getattr(layer, "weight", None), "placements")
    if is_in_order and ".experts." not in target.path and (is_sharded or local == target):
        seen[layer] = local


def _as_seen(target: Target, inputs: int, outputs: int) -> Target:
    """The target, given how many of its inputs and outputs this rank has."""
    splits_inputs, splits_outputs = inputs != target.inputs, outputs != target.outputs
    return replace(target, splits_inputs=splits_inputs, splits_outputs=splits_outputs)


@contextmanager
def _hooked(hooks: dict[nn.Module, Any]) -> Iterator[None]:
    with ExitStack() as cleanup:
        for layer, hook in hooks.items():
            cleanup.enter_context(layer.register_forward_hook(hook))
        yield


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _shard(factor: Tensor, mesh: Any, placements: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor  # slow to import

    return distribute_tensor(factor, mesh, placements, src_data_rank=None).to_local()
