"""Turns recorded nodes into the stages of a program."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.program import (
    Buffer,
    Elementwise,
    Linear,
    Matrix,
    Node,
    Program,
    Reduction,
    Rows,
    Stage,
    View,
)


def needed_for(output: Buffer, nodes: list[Node]) -> list[Node]:
    """The nodes without those whose results nothing reads, such as a router's auxiliary ones."""
    needed, kept = {output}, []
    for node in reversed(nodes):
        if node.output.buffer in needed:
            kept.append(node)
            if isinstance(node, Elementwise) and _fills_buffer(node.output):
                needed.remove(node.output.buffer)  # what it held before is lost
            needed.update(view.buffer for view in node.inputs)
    return kept[::-1]


def with_joined_projections(program: Program) -> Program:
    """Makes one product of those that share an input: query, key and value; gate and up."""
    joined: dict[Node, Node | None] = {}
    moved: dict[Buffer, tuple[Buffer, int]] = {}
    matrices: dict[tuple[Matrix, ...], Matrix] = {}  # some models run one layer several times
    for group in _sharing_an_input(program):
        key = tuple(node.matrix for node in group)
        matrix = matrices.setdefault(key, Matrix(*(part for x in key for part in x.parts)))
        joined |= dict.fromkeys(group) | {group[0]: _joined(group, matrix, moved)}

    def new_place(view: View) -> View:
        buffer, first = moved.get(view.buffer, (view.buffer, 0))
        return replace(view, buffer=buffer, offset=view.offset + first)

    nodes = [
        replace(new, output=new_place(new.output), inputs=tuple(map(new_place, new.inputs)))
        for node in program.nodes
        if (new := joined.get(node, node)) is not None
    ]
    return replace(program, stages=as_stages(nodes))


def as_stages(nodes: list[Any]) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    for are_rows, run in groupby(nodes, lambda node: isinstance(node, Elementwise | Reduction)):
        members = tuple(run)
        stages += [Rows(members)] if are_rows else members
    return tuple(stages)


def _sharing_an_input(program: Program) -> list[list[Linear]]:
    groups: dict[Hashable, list[Linear]] = defaultdict(list)
    writes: Counter[Buffer] = Counter()
    for node in program.nodes:
        is_one_row = node.output.shape[:1] == (1,) and len(node.inputs) == 1
        if isinstance(node, Linear) and is_one_row and node.output.buffer is not program.output:
            [row], kind = node.inputs, node.matrix.kind
            groups[row.buffer, writes[row.buffer], row.offset, row.shape, kind].append(node)
        writes[node.output.buffer] += 1
    return [group for group in groups.values() if len(group) > 1]


def _joined(group: list[Linear], matrix: Matrix, moved: dict[Buffer, tuple[Buffer, int]]) -> Linear:
    """One node for the group. `moved` learns where in its output each one's now lies."""
    buffer, first, projections = Buffer(matrix.shape[1]), 0, []
    for node in group:
        moved[node.output.buffer] = buffer, first
        projections += [replace(part, first=first + part.first) for part in node.projections]
        first += node.output.size
    bias: Tensor | None = None
    if biases := [node.bias for node in group if node.bias is not None]:
        parts = [biases[0].new_zeros(x.output.shape) if x.bias is None else x.bias for x in group]
        bias = torch.cat(parts, dim=1)
    output = View(buffer, 0, (1, first), (first, 1))
    return Linear(output, group[0].inputs, matrix, bias, tuple(projections))


def _fills_buffer(view: View) -> bool:
    return view.size == view.buffer.size
