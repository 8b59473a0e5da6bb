"""LoRA adapters beside the model's own weights, any number of them in one pass."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from logprobe_workers.engine.kernels.interface import Array, Backend, Executor
from logprobe_workers.engine.kernels.program import Program
from logprobe_workers.engine.runners import adapter_hooks
from logprobe_workers.engine.runners.adapter_hooks import HookedLayers, Hooks, Trial
from logprobe_workers.engine.runners.adapter_placement import (
    BaseLayer,
    PartialNorms,
    Sharding,
    complete_norms,
)
from logprobe_workers.engine.runners.adapter_programs import ProgramLayers
from logprobe_workers.engine.runners.adapter_targets import Target, parts_for_media, targets_of
from logprobe_workers.engine.runners.adapter_weights import Change, read_changes
from logprobe_workers.engine.runners.runner import Project
from logprobe_workers.machine import release_free_memory
from logprobe_workers.messages.adapters import Adapter

_HEAD_TRIALS = (3, 5)  # rows


@dataclass
class _Loaded:
    layout: Any = None  # the layers' own
    partial_norms: list[PartialNorms] = field(default_factory=list)  # until the ranks meet
    saved: dict[Target, Change] | None = None  # on the host, if the layout follows the base


class Adapters:
    def __init__(self, model: Any) -> None:
        self._model, self._device = model, model.device
        self._candidates = targets_of(model)
        self._shardings = {
            target.path: Sharding.of(getattr(model.get_submodule(target.path), "weight", None))
            for target in self._candidates
        }
        self._layers: HookedLayers | ProgramLayers = HookedLayers(model, [], [])
        self._for_media: list[str] = []
        self._loaded: dict[int, _Loaded] = {}
        self._base_lock = threading.Lock()  # held while the base's weights are read or written

    def load(self, number: int, adapter: Adapter) -> None:
        """Read an adapter onto the device. Any thread may call it."""
        try:
            self._read(number, adapter)
        finally:
            release_free_memory()

    def drop(self, number: int) -> None:
        self._loaded.pop(number, None)
        release_free_memory()

    @contextmanager
    def changing_base(self) -> Iterator[None]:
        """A context for writing the base's weights between two steps. The adapters then go on the
        new ones: DoRA's norms follow them, and what an adapter has saved stays as it is."""
        with self._base_lock:
            try:
                yield
            finally:
                for loaded in list(self._loaded.values()):
                    if loaded.saved is not None:
                        self._lay_out(loaded, loaded.saved)

    def follow(self, programs: list[Program], executor: Executor) -> ProgramLayers:
        """Take the layers that can be adapted from the traced backbone and head."""
        self._layers = layers = ProgramLayers(self._candidates, programs, executor, self._device)
        used = [self._model.get_submodule(target.path) for target in layers.targets]
        self._for_media = parts_for_media(self._model, used)
        return layers

    def survey(self, trials: Iterable[Trial], head: Project, hidden: Tensor) -> None:
        """Find the layers that can be adapted where PyTorch runs them. `trials` are passes of the
        backbone, and `hidden` are any final states."""
        rows = [hidden.new_zeros((count, hidden.shape[1])) for count in _HEAD_TRIALS]
        trials = [*trials, *((len(each), partial(head, each)) for each in rows)]
        self._layers = layers = HookedLayers(self._model, self._candidates, trials)
        self._for_media = parts_for_media(self._model, layers.called)

    def for_pass(self, numbers: Array) -> dict[int, Any]:
        """These adapters' layouts, for a pass that all tensor-parallel ranks make."""
        for number in _distinct(numbers):
            loaded = self._loaded[number]
            if loaded.partial_norms:
                complete_norms(loaded.partial_norms)
                loaded.partial_norms = []
        return self.for_head(numbers)

    def for_head(self, numbers: Array) -> dict[int, Any]:
        """These adapters' layouts, for the head, which every rank has whole."""
        return {number: self._loaded[number].layout for number in _distinct(numbers)}

    def hooks(self, numbers: Array) -> Hooks:
        """The hooks that apply these adapters to a backbone that PyTorch runs."""
        assert isinstance(self._layers, HookedLayers)
        return self._layers.hooks(self.for_pass(numbers), in_head=False)

    def hooked_head(self, head: Project, backend: Backend, numbers: Array | None) -> Project:
        """A head that PyTorch runs, for rows with these adapters, or with one for all."""
        if numbers is None:
            return head
        assert isinstance(self._layers, HookedLayers)
        if not (hooks := self._layers.hooks(self.for_head(numbers), in_head=True)):
            return head

        def project(hidden: Tensor) -> Tensor:
            with adapter_hooks.applied(hooks, *backend.transfer.upload([numbers])):
                return head(hidden)

        return project

    def _read(self, number: int, adapter: Adapter) -> None:
        changes = read_changes(adapter, self._layers.targets, self._for_media)
        with self._base_lock:
            self._loaded[number] = self._lay_out(_Loaded(), changes)

    def _lay_out(self, loaded: _Loaded, saved: dict[Target, Change]) -> _Loaded:
        loaded.layout, loaded.partial_norms, changes = None, [], {}  # frees the memory first
        for target, change in saved.items():
            read_rows = partial(self._layers.weight_rows, target)
            base = BaseLayer(target, self._shardings[target.path], self._device, read_rows)
            placed, norms = base.place(change)
            loaded.partial_norms += [] if norms is None else [norms]
            if placed.factors is not None or placed.parameters:
                changes[target] = placed
            if change.magnitudes is not None or (change.parameters and target.kind != "norm"):
                loaded.saved = saved
        loaded.layout = self._layers.lay_out(changes)
        return loaded


def _distinct(numbers: Array) -> list[int]:
    return sorted(set(numbers.tolist()) - {0})
