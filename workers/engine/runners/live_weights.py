"""Writes new values of a model's parameters into the tensors that its runner computes with.

Where PyTorch runs the layers, those are the parameters. A traced model's lie in an executor's
packed matrices, and in constants that were derived from them. No address changes, so compiled code
and graphs stay valid.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.interface import Executor
from logprobe_workers.engine.kernels.program import Linear, Lookup, Matrix, Program
from logprobe_workers.engine.runners.derivations import Derivations
from logprobe_workers.engine.runners.stored_weights import storage_of, stored


@dataclass(frozen=True)
class _Columns:
    """The part of a matrix, from its column `first` on, that is a view of another tensor."""

    matrix: Matrix
    first: int
    view: tuple[Any, ...]  # its shape, strides and offset


@dataclass
class _Place:
    """Where one parameter is held."""

    shard: Callable[[Tensor], Any]  # all of its values -> this rank's
    tensor: Tensor | None  # unless only matrices hold it
    columns: list[_Columns] = field(default_factory=list)


class LiveWeights:
    def __init__(self, model: Any) -> None:
        """Takes the parameters as they are now, each contiguous and in a storage of its own."""
        named = model.state_dict(keep_vars=True).items()
        parameters = {name: x for name, x in named if isinstance(x, Tensor)}
        places = {id(x): _Place(_sharding(x), _local(x)) for x in parameters.values()}
        self._places = {name: places[id(x)] for name, x in parameters.items()}
        self.types = {name: _local(x).dtype for name, x in parameters.items()}
        self.shapes = {name: x.shape for name, x in parameters.items()}
        firsts = {id(x): name for name, x in reversed(parameters.items())}
        # Each rank has a whole head of its own, which is tied only by its name.
        self.ties = {name: firsts[id(x)] for name, x in parameters.items()} | {
            name: firsts[id(parameters[other])]
            for name, other in getattr(model, "all_tied_weights_keys", {}).items()
            if {name, other} <= parameters.keys()
        }
        self.obstacle: str | None = None  # why the weights cannot be updated
        self.derivations = Derivations(map(_local, parameters.values()))
        self._watched = [(x, x._version) for x in parameters.values()]
        self._executor: Executor | None = None
        self._derived: list[tuple[Tensor, _Columns]] = []  # matrices' parts that are no parameter

    def check_aliases(self, tensors: Iterable[Tensor]) -> None:
        """Notes whether these tensors, which the runner keeps, change with the parameters."""
        held = {storage_of(x.tensor) for x in self._places.values() if x.tensor is not None}
        if not held.issuperset(map(storage_of, tensors)):
            self.obstacle = "its attention sinks are computed from its weights"

    def check_unchanged(self) -> None:
        """Notes whether the model's code has written a parameter, as RWKV's does."""
        if any(x._version != version for x, version in self._watched):
            self.obstacle = "its code changes its own weights"
        self._watched = []

    def follow(self, programs: list[Program], executor: Executor) -> None:
        """Learns the matrices that `executor` is about to pack, and lets go of their parameters."""
        self.check_unchanged()
        if self.derivations.left_pytorch:
            self.obstacle = "its code reads its weights' values in Python"
        nodes = [x for program in programs for x in program.nodes if isinstance(x, Linear | Lookup)]
        uses: dict[int, list[tuple[Tensor, _Columns]]] = defaultdict(list)
        for matrix in dict.fromkeys(node.matrix for node in nodes):
            first = 0
            for part in matrix.parts:
                view = part.shape, part.stride(), part.storage_offset()
                uses[storage_of(part)].append((part, _Columns(matrix, first, view)))
                first += part.shape[1]
        for place in self._places.values():
            if place.tensor is not None and (storage := storage_of(place.tensor)) in uses:
                place.columns = [columns for _, columns in uses.pop(storage)]
                place.tensor = place.tensor if storage in self.derivations.read else None
        self._executor, self._derived = executor, [use for rest in uses.values() for use in rest]

    @torch.inference_mode()
    def write(self, tensors: Iterable[tuple[list[str], Tensor]]) -> None:
        """Gives parameters new values, which their types hold. Tied ones come as one list."""
        for names, values in tensors:
            for place in {id(self._places[name]): self._places[name] for name in names}.values():
                local = place.shard(values).contiguous()
                if place.tensor is not None:
                    place.tensor.copy_(local)
                for columns in place.columns:
                    shape, strides, offset = columns.view
                    start = local.storage_offset() + offset
                    self._write_columns(local.as_strided(shape, strides, start), columns)
        if self._executor is not None:
            self.derivations.repeat()
            for part, columns in self._derived:
                self._write_columns(part, columns)

    def _write_columns(self, values: Tensor, columns: _Columns) -> None:
        assert self._executor is not None
        self._executor.write(columns.matrix, columns.first, values)


def deriving_from(weights: LiveWeights | None) -> AbstractContextManager[object]:
    """A context for computing constants from the parameters, which updates then compute anew."""
    return nullcontext() if weights is None else weights.derivations


def _local(parameter: Tensor) -> Tensor:
    return stored(getattr(parameter, "_local_tensor", parameter))


def _sharding(parameter: Any) -> Callable[[Tensor], Any]:
    if not hasattr(parameter, "placements"):
        return lambda values: values
    from transformers.distributed.sharding_utils import DtensorShardOperation  # slow to import

    return DtensorShardOperation(parameter).shard_tensor
