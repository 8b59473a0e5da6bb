"""Runs traced programs with the Triton kernels. Nothing waits for the device.

Each buffer is a tensor [tokens, size] from its first stage to its last, so PyTorch's allocator, or
a graph's pool, reuses the memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.adapter_tables import PackedAdapter
from logprobe_workers.engine.kernels.cuda import linear
from logprobe_workers.engine.kernels.cuda.adapters import TritonAdapters
from logprobe_workers.engine.kernels.cuda.codes import Codes, lay_out
from logprobe_workers.engine.kernels.cuda.pieces import Pieces, padded, write
from logprobe_workers.engine.kernels.cuda.recurrence import Recurrences
from logprobe_workers.engine.kernels.cuda.row_source import Cut, is_whole
from logprobe_workers.engine.kernels.cuda.rows import RowKernel
from logprobe_workers.engine.kernels.interface import Array, Changes, Context, Upload
from logprobe_workers.engine.kernels.program import (
    Attend,
    Buffer,
    Collective,
    History,
    Inject,
    Linear,
    Lookup,
    Matrix,
    Node,
    Program,
    Rows,
    Scan,
    Stage,
    View,
)


class TritonExecutor:
    def __init__(self, device: torch.device, upload: Upload) -> None:
        self.device, self.adapters = device, TritonAdapters(device, upload)
        self.matrices: WeakKeyDictionary[Matrix, Pieces | Codes] = WeakKeyDictionary()

    def compile(self, program: Program) -> "TritonProgram":
        for node in program.nodes:
            if isinstance(node, Linear | Lookup) and node.matrix not in self.matrices:
                self.matrices[node.matrix] = lay_out(node.matrix)
            if isinstance(node, Linear | Lookup):
                self.adapters.add_stage(node)
        return TritonProgram(self, _with_cuts(program))

    def write(self, matrix: Matrix, first: int, weights: Tensor) -> None:
        pieces = self.matrices[matrix]
        assert isinstance(pieces, Pieces)  # a quantised model refuses
        write(pieces, first, weights)

    def pack_adapter(self, changes: Changes) -> PackedAdapter:
        return self.adapters.pack(changes)

    def adapter_arrays(self, adapters: Mapping[int, PackedAdapter], numbers: Array) -> list[Array]:
        return self.adapters.arrays(adapters, numbers)


@dataclass
class _Pass:
    """One run of a program."""

    tokens: int
    device: torch.device
    context: Context
    recurrences: Recurrences | None
    tensors: dict[Buffer, Tensor] = field(default_factory=dict)

    def tensor(self, buffer: Buffer) -> Tensor:
        if buffer.constant is not None:
            return buffer.constant
        if buffer not in self.tensors:
            shape = self.tokens, buffer.size
            self.tensors[buffer] = torch.empty(shape, dtype=torch.float32, device=self.device)
        return self.tensors[buffer]

    def read(self, view: View) -> Tensor:
        """[tokens, *view.shape]"""
        whole = self.tensor(view.buffer)
        strides = view.buffer.size if view.buffer.constant is None else 0, *view.strides
        offset = int(whole.storage_offset()) + view.offset
        return whole.as_strided((self.tokens, *view.shape), strides, offset)

    def write(self, view: View, result: Tensor) -> None:
        """The result may become the buffer, so nothing else may keep it."""
        if is_whole(view):
            self.tensors[view.buffer] = result.reshape(self.tokens, -1).contiguous()
        else:
            self.read(view).copy_(result.reshape(self.tokens, *view.shape))


class TritonProgram:
    def __init__(self, executor: TritonExecutor, program: Program) -> None:
        self._executor, self._program = executor, program
        self._states: dict[Node, Tensor] = {}
        self._state_count = 0
        lifetimes = program.lifetimes()
        self._ending: list[list[Buffer]] = [[] for _ in program.stages]
        for buffer, (_, last) in lifetimes.items():
            if 0 <= last < len(program.stages):
                self._ending[last].append(buffer)
        private = {buffer for buffer, (first, last) in lifetimes.items() if first == last}
        self._row_kernels = {
            stage: RowKernel(list(stage.nodes), private, executor.adapters.sites)
            for stage in program.stages
            if isinstance(stage, Rows)
        }

    def allocate(self, states: int) -> None:
        self._states, self._state_count = {}, states
        for stage in self._program.stages:
            if isinstance(stage, History | Scan):
                shape, device = (states, stage.state_size), self._executor.device
                self._states[stage] = torch.zeros(shape, dtype=torch.float32, device=device)

    def __call__(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        executor, moves, tables = self._executor, context.states, next(iter(context.adapters), None)
        step = _Pass(
            len(inputs[0]),
            executor.device,
            context,
            None if moves is None else Recurrences(moves, self._state_count),
        )
        if step.tokens:
            for buffer, tensor in zip(self._program.inputs, inputs, strict=True):
                step.tensor(buffer).copy_(tensor.reshape(step.tokens, -1))
            for stage, ending in zip(self._program.stages, self._ending, strict=True):
                if isinstance(stage, Rows):
                    pieces = linear.pieces_for(context.precision)
                    self._row_kernels[stage](step.tensor, step.tokens, pieces, tables)
                elif not isinstance(stage, Inject):
                    step.write(stage.output, self._result(stage, step))
                elif context.images is not None:
                    context.images.inject(stage.level, step.read(stage.output))
                for buffer in ending:
                    step.tensors.pop(buffer, None)
        return step.tensor(self._program.output)

    def _result(self, node: Node, step: _Pass) -> Tensor:
        inputs = list(map(step.read, node.inputs))
        if isinstance(node, Linear):
            return self._multiply(node, step, *inputs)
        if isinstance(node, Lookup):
            return self._look_up(node, step, inputs[0])
        if isinstance(node, Attend):
            attention, layer, arrays = step.context.attention[node.layer]
            return attention(layer, inputs[0], inputs[1], inputs[2], arrays)
        if isinstance(node, Collective):
            # An exchange may work in place.
            rows = inputs[0].clone(memory_format=torch.contiguous_format)
            return node.exchange(rows.view(step.tokens, -1))
        assert step.recurrences is not None
        if isinstance(node, History):
            return step.recurrences.history(self._states[node], inputs[0], node.output.shape[0])
        return step.recurrences.scan(self._states[node], *inputs)

    def _multiply(
        self, node: Linear, step: _Pass, cut: Tensor, scales: Tensor, choices: Tensor | None = None
    ) -> Tensor:
        weights, precision = self._executor.matrices[node.matrix], step.context.precision
        rows = Pieces(cut.view(torch.float16).view(-1, 2, cut.shape[2]), scales.flatten())
        grouping = None if choices is None else linear.group_rows(choices, node.matrix.shape[0])
        repeats = node.output.shape[0] // cut.shape[1]
        outputs = linear.multiply(rows, weights, precision, node.bias, grouping, repeats)
        if step.context.adapters and node.projections:
            self._executor.adapters.add_products(node, rows, outputs, step.context)
        return outputs

    def _look_up(self, node: Lookup, step: _Pass, indices: Tensor) -> Tensor:
        outputs = linear.look_up(indices, self._executor.matrices[node.matrix], node.output.size)
        if step.context.adapters and node.path:
            self._executor.adapters.look_up(node, indices, outputs, step.context)
        return outputs


def _with_cuts(program: Program) -> Program:
    """Has the row kernel before each product cut its rows into pieces. A `Linear` then has their
    numbers and scales in place of its first input."""
    stages: list[Stage] = []
    for stage in program.stages:
        if isinstance(stage, Linear):
            rows, *choices = stage.inputs
            if rows.strides[0] == 0:  # as for a token's experts
                rows = replace(rows, shape=(1, rows.shape[1]))
            count, depth = rows.shape[0], padded(rows.shape[1])
            numbers = View(Buffer(count * depth), 0, (count, depth), (depth, 1))
            scales = View(Buffer(count), 0, (count,), (1,))
            before = stages.pop() if stages and isinstance(stages[-1], Rows) else Rows(())
            assert isinstance(before, Rows)
            cut = Cut(numbers, (rows,), scales.buffer)
            stages.append(Rows((*before.nodes, cut)))  # type: ignore[arg-type]
            stage = replace(stage, inputs=(numbers, scales, *choices))
        stages.append(stage)
    return replace(program, stages=tuple(stages))
