"""Adapters in traced programs. The executor applies them, but for an output head that an adapter
replaces: that is a program of its own, so that its rows are not projected twice."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.kernels.interface import (
    Array,
    Backend,
    Changes,
    Context,
    Executable,
    Executor,
)
from logprobe_workers.engine.kernels.program import Buffer, Linear, Lookup, Matrix, Program, View
from logprobe_workers.engine.runners.adapter_targets import Target
from logprobe_workers.engine.runners.adapter_weights import Change
from logprobe_workers.engine.runners.runner import Project


@dataclass(frozen=True)
class _Packed:
    layout: Any  # the executor's
    changes_head: bool
    own_head: Executable | None


class ProgramLayers:
    def __init__(
        self, candidates: list[Target], programs: list[Program], executor: Executor, device: Any
    ) -> None:
        """Finds the layers that can be adapted in the backbone's and the head's program."""
        self._executor, self._head, self._device = executor, programs[1], device
        nodes = [node for program in programs for node in program.nodes]
        # Each layer's matrix, and its rows there:
        self._places: dict[str, tuple[Matrix, range]] = {}
        for node in nodes:
            if isinstance(node, Lookup) and node.path:
                self._places[node.path] = node.matrix, range(node.matrix.shape[1])
            elif isinstance(node, Linear):
                for part in node.projections:
                    rows = range(part.first, part.first + part.width)
                    self._places[part.path] = node.matrix, rows
        self._unnamed = {x.matrix for x in nodes if isinstance(x, Linear) and not x.projections}
        vectors = {view.buffer.parameter for node in nodes for view in node.inputs}
        self.targets = [
            self._as_seen(target) if target.kind != "norm" else target
            for target in candidates
            if target.path in self._places
            or all(f"{target.path}.{name}" in vectors for name, _ in target.shapes)
        ]

    def weight_rows(self, target: Target, rows: slice) -> Tensor:
        """Looks them up as an embedding's are, which the executor can do in all its layouts."""
        matrix, own = self._places[target.path]
        index, row = (View(Buffer(size), 0, (size,), (1,)) for size in (1, matrix.shape[2]))
        program = Program((index.buffer,), (Lookup(row, (index,), matrix),), row.buffer)
        numbers = torch.arange(own[rows].start, own[rows].stop, device=self._device)
        return self._executor.compile(program)([numbers], Context(torch.float32))

    def lay_out(self, changes: Mapping[Target, Change]) -> _Packed:
        factors, tables, in_head, vectors = {}, {}, {}, dict[str, Tensor]()
        for target, change in changes.items():
            path, own = target.path, change.parameters
            if change.factors is not None:
                factors[path] = change.factors
            if target.kind == "norm":
                vectors |= {f"{path}.{name}": values for name, values in own.items()}
            elif own and target.kind == "embedding":
                tables[path] = own["weight"]
            elif own:
                in_head[path] = own
        stages = tuple(_with_parameters(stage, in_head) for stage in self._head.stages)
        return _Packed(
            self._executor.pack_adapter(Changes(factors, tables, vectors)),
            any(target.is_in_head for target in changes),
            self._executor.compile(replace(self._head, stages=stages)) if in_head else None,
        )

    def arrays(self, adapters: Mapping[int, _Packed], numbers: Array) -> list[Array]:
        return _arrays(self._executor, adapters, numbers)

    def head(
        self, base: Executable, backend: Backend, adapters: Mapping[int, _Packed], numbers: Array
    ) -> Project | None:
        """The head for rows with these adapters' numbers, unless none of them changes it."""
        changing = {number: x for number, x in adapters.items() if x.changes_head}
        project = partial(_project, self._executor, base, backend, changing, numbers)
        return project if changing else None

    def _as_seen(self, target: Target) -> Target:
        matrix, rows = self._places[target.path]
        if target.kind == "embedding":
            # Code that multiplies by the embedding's weight itself would meet an adapter's too.
            is_replaceable = matrix not in self._unnamed
            return replace(
                target.as_seen(len(rows), matrix.shape[2]), is_replaceable=is_replaceable
            )
        is_replaceable = target.is_replaceable and any(
            _sole_path(node) == target.path and (node.bias is None) == (len(target.shapes) == 1)
            for node in self._head.nodes
            if isinstance(node, Linear)
        )
        return replace(target.as_seen(matrix.shape[2], len(rows)), is_replaceable=is_replaceable)


def _sole_path(node: Linear) -> str:
    """The path of the layer that the node is, if it is exactly one."""
    is_one = [part.width for part in node.projections] == [node.output.size]
    return node.projections[0].path if is_one else ""


def _with_parameters(stage: Any, parameters: Mapping[str, Mapping[str, Tensor]]) -> Any:
    if not isinstance(stage, Linear) or (own := parameters.get(_sole_path(stage))) is None:
        return stage
    matrix = Matrix(own["weight"][None]) if "weight" in own else stage.matrix
    return replace(stage, matrix=matrix, bias=own["bias"][None] if "bias" in own else stage.bias)


def _arrays(executor: Executor, adapters: Mapping[int, _Packed], numbers: Array) -> list[Array]:
    return executor.adapter_arrays({key: x.layout for key, x in adapters.items()}, numbers)


def _project(
    executor: Executor,
    base: Executable,
    backend: Backend,
    adapters: Mapping[int, _Packed],
    numbers: Array,
    hidden: Tensor,
) -> Tensor:
    """Runs each distinct head once, on its rows."""
    numbers, upload = np.broadcast_to(numbers, len(hidden)), backend.transfer.upload
    heads = {number: x.own_head for number, x in adapters.items() if x.own_head is not None}
    choices = np.where(np.isin(numbers, list(heads)), numbers, 0)
    logits: Tensor | None = None
    for choice in np.unique(choices).tolist():
        rows = np.flatnonzero(choices == choice)
        places, *inputs = upload([rows, *_arrays(executor, adapters, numbers[rows])])
        context = Context(backend.precision, adapters=inputs)
        part = heads.get(choice, base)([hidden.index_select(0, places)], context)
        if len(rows) == len(hidden):
            return part
        logits = part.new_empty((len(hidden), part.shape[1])) if logits is None else logits
        logits.index_copy_(0, places, part)
    assert logits is not None
    return logits
