"""Runs a program on x86: all of a step's stages in one call, unless ranks must talk in between or
the step has an image's features."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.kernels.adapter_tables import PackedAdapter, Sites
from logprobe_workers.engine.kernels.interface import Array, Changes, Context
from logprobe_workers.engine.kernels.program import (
    Attend,
    Buffer,
    Collective,
    History,
    Inject,
    Linear,
    Lookup,
    Matrix,
    Program,
    Projection,
    Rows,
    Scan,
    View,
)
from logprobe_workers.engine.kernels.x86 import (
    adapters,
    attention_kernel,
    linear,
    packed_linear,
    recurrences,
    rows,
)
from logprobe_workers.engine.kernels.x86.arena import Arena
from logprobe_workers.engine.kernels.x86.laying_out import lay_out
from logprobe_workers.engine.kernels.x86.panels import (
    Panels,
    block_bytes,
    write_panels,
)
from logprobe_workers.engine.kernels.x86.simd import LANES
from logprobe_workers.engine.kernels.x86.stages import Frame, Place, as_words, run_stages

Kernel = Callable[[torch.dtype], int]  # the precision -> its address


class NativeExecutor:
    def __init__(self) -> None:
        self.sites = Sites(adapters.RECORD_WORDS)
        self.most_projections = 1  # of any stage
        self._panels: WeakKeyDictionary[Matrix, Tensor] = WeakKeyDictionary()
        self._local = threading.local()  # an adapter is loaded beside the steps

    def compile(self, program: Program) -> "_Executable":
        return _Executable(program, self)

    def write(self, matrix: Matrix, first: int, weights: Tensor) -> None:
        write_panels(self._panels[matrix], first, weights)

    def pack_adapter(self, changes: Changes) -> PackedAdapter:
        return adapters.pack_adapter(changes, self.sites)

    def adapter_arrays(self, loaded: Mapping[int, PackedAdapter], numbers: Array) -> list[Array]:
        return adapters.step_arrays(loaded, numbers, self.most_projections)

    def linear_kernel(self, dtype: torch.dtype) -> Kernel:
        """The kernel for weights of that type."""
        return lambda _: linear.linear(dtype)

    def panels_of(self, matrix: Matrix) -> Tensor:
        if matrix not in self._panels:
            self._panels[matrix] = lay_out(matrix)
        return self._panels[matrix]

    def scratch(self, size: int) -> Tensor:
        """At least that many bytes for each thread."""
        scratch: Tensor | None = getattr(self._local, "scratch", None)
        threads, held = torch.get_num_threads(), 0 if scratch is None else scratch.shape[1]
        if scratch is None or threads != len(scratch) or size > held:
            size = max(held, size + -size % 4096)
            scratch = self._local.scratch = torch.zeros(threads, size, dtype=torch.uint8)
        return scratch


@dataclass
class _Section:
    """The stages up to one that PyTorch runs."""

    stages: list[tuple[Kernel, Array, bool]] = field(default_factory=list)  # is it for adapters?
    last: Collective | Inject | None = None
    _tables: dict[tuple[torch.dtype, bool], Array] = field(default_factory=dict)

    def table(self, precision: torch.dtype, has_adapters: bool) -> Array:
        if (precision, has_adapters) not in self._tables:
            chosen = [stage for stage in self.stages if has_adapters or not stage[2]]
            addresses = [(kernel(precision), record.ctypes.data) for kernel, record, _ in chosen]
            self._tables[precision, has_adapters] = np.array(addresses, np.int64).reshape(-1, 2)
        return self._tables[precision, has_adapters]


class _Executable:
    def __init__(self, program: Program, executor: NativeExecutor) -> None:
        self._program, self._executor, self._arena = (
            program,
            executor,
            Arena(program, executor.sites),
        )
        self._for_text, self._for_images = [_Section()], [_Section()]
        self._kept: list[Any] = []  # what the records point to
        self._scratch_bytes, self._scratch_bytes_per_token = 0, 0
        self._state_sizes: list[int] = []
        for stage in program.stages:
            self._lower(stage)
        self.allocate(0)

    def allocate(self, states: int) -> None:
        self._pools = [torch.zeros(states, size) for size in self._state_sizes]
        self._pool_addresses = np.array([pool.data_ptr() for pool in self._pools], np.int64)

    def __call__(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        tokens = len(inputs[0])
        memory = torch.empty(tokens * self._arena.token_bytes // 4)
        for buffer, values in zip(self._program.inputs, inputs, strict=True):
            self._rows(memory, tokens, _whole(buffer)).copy_(values.reshape(tokens, -1))
        calls: Any = context.attention
        plans = np.array([native.plan(layer) for native, layer, _ in calls], np.int64)
        adapted: tuple[int, ...] = ()
        if context.adapters:
            tables, low_rank = context.adapters
            adapted = tables.data_ptr(), low_rank.data_ptr(), low_rank.shape[2]
        needed = self._scratch_bytes + tokens * self._scratch_bytes_per_token
        scratch = self._executor.scratch(needed)
        states = 0 if context.states is None else context.states.data_ptr()
        frame = Frame(
            *(tokens, memory.data_ptr(), scratch.data_ptr(), scratch.stride(0), plans.ctypes.data),
            *(states, self._pool_addresses.ctypes.data, *adapted),
        )
        images = context.images
        for section in self._for_text if images is None else self._for_images:
            run_stages(len(scratch), section.table(context.precision, bool(adapted)), frame)
            if isinstance(node := section.last, Collective):
                result = node.exchange(self._rows(memory, tokens, node.inputs[0]))
                self._rows(memory, tokens, node.output).copy_(result)
            elif node is not None and images is not None:
                images.inject(node.level, self._rows(memory, tokens, node.output))
        return self._rows(memory, tokens, _whole(self._program.output))

    def _rows(self, memory: Tensor, tokens: int, view: View) -> Tensor:
        """A contiguous view of the arena, as [tokens, size]."""
        _, offset, start, stride = self._arena.place_of(view)
        return memory.as_strided(
            (tokens, view.size), (stride // 4, 1), (offset + start * tokens) // 4
        )

    def _add(self, kernel: Kernel, record: tuple[Any, ...], for_adapters: bool = False) -> None:
        stage = kernel, as_words(record), for_adapters
        for sections in (self._for_text, self._for_images):
            sections[-1].stages.append(stage)

    def _need(self, size: int, per_token: int = 0) -> None:
        self._scratch_bytes = max(self._scratch_bytes, size)
        self._scratch_bytes_per_token = max(self._scratch_bytes_per_token, per_token)

    def _places(self, *views: View) -> list[Place]:
        return list(map(self._arena.place_of, views))

    def _lower(self, stage: Any) -> None:
        match stage:
            case Rows():
                self._lower_rows(stage)
            case Linear():
                self._lower_linear(stage)
            case Lookup():
                self._lower_lookup(stage)
                if stage.path:
                    self._adapt_lookup(stage)
            case Attend():
                views = (*stage.inputs, stage.output)
                places, shapes = self._places(*views), [view.shape for view in views]
                call = attention_kernel.AttendRecord.of(stage.layer, stage.rule, places, shapes)
                self._need(call.scratch_bytes)
                self._add(attention_kernel.attend, call)
            case History() | Scan():
                self._lower_recurrence(stage)
            case Collective():
                _end_section(self._for_text, stage)
                _end_section(self._for_images, stage)
            case Inject():
                _end_section(self._for_images, stage)

    def _lower_rows(self, stage: Rows) -> None:
        spare, place_of = self._arena.scratch_bytes, self._arena.place_of
        steps = [x for node in stage.nodes for x in rows.instructions_for(node, place_of, spare)]
        self._kept.append(words := as_words(*steps))
        self._need(spare + 4 * 4 * max(step.rows * step.length for step in steps))
        self._add(lambda _: rows.rows(), rows.RowsRecord(words.ctypes.data, len(steps)))

    def _lower_linear(self, node: Linear) -> None:
        source, matrix = node.inputs[0], self._matrix(node.matrix, node.bias)
        inputs, choices, outputs = self._places(source, node.inputs[-1], node.output)
        groups = node.matrix.shape[0] if len(node.inputs) > 1 else 0
        record = linear.LinearRecord(
            *(inputs, source.shape[0], 4 * source.strides[0], outputs, choices, groups),
            *(self._executor.panels_of(node.matrix)[0].nbytes, matrix, block_bytes(matrix.depth)),
        )
        if node.matrix.layout is None:
            self._add(self._executor.linear_kernel(node.matrix.dtype), record)
        else:
            record = record._replace(block_bytes=packed_linear.block_bytes(matrix.depth))
            self._add(lambda _: packed_linear.linear(), (record, self._packing(node.matrix)))
        self._need(*linear.scratch_bytes(record))
        if count := len(node.projections):
            self._executor.most_projections = max(self._executor.most_projections, count)
            sites = self._executor.sites
            self._kept.append(words := np.array([sites.word_of(x.path) for x in node.projections]))
            shrinking = adapters.ShrinkRecord(inputs, matrix.depth, words.ctypes.data, count)
            self._add(lambda _: adapters.shrink(), shrinking, for_adapters=True)
            self._add_expansion(node.projections, outputs, matrix.bias)

    def _lower_lookup(self, node: Lookup) -> None:
        (row, output), dtype = self._places(*node.inputs, node.output), node.matrix.dtype
        record = linear.LookupRecord(row, output, self._matrix(node.matrix, None))
        if node.matrix.layout is None:
            self._add(lambda _: linear.lookup(dtype), record)
        else:
            self._need(packed_linear.UNPACKED_BYTES)
            self._add(lambda _: packed_linear.lookup(), (record, self._packing(node.matrix)))

    def _adapt_lookup(self, node: Lookup) -> None:
        (row, output), (_, *shape) = self._places(*node.inputs, node.output), node.matrix.shape
        self._executor.sites.embeddings.add(node.path)
        record = adapters.LookupRecord(self._executor.sites.word_of(node.path), row, output, *shape)
        self._add(lambda _: adapters.look_up(), record, for_adapters=True)
        self._add_expansion([Projection(node.path, 0, record.size)], output, 0)

    def _add_expansion(self, projections: Sequence[Projection], outputs: Place, bias: int) -> None:
        spans: list[adapters.Span] = []
        for place, part in enumerate(projections):
            word, first = self._executor.sites.word_of(part.path), 4 * part.first
            own = outputs._replace(offset=outputs.offset + first)
            spans += adapters.spans_of(word, place, part.width, own, bias and bias + first)
        self._kept.append(words := as_words(*spans))
        record = adapters.ExpandRecord(words.ctypes.data, len(spans))
        self._add(lambda _: adapters.expand(), record, for_adapters=True)

    def _packing(self, matrix: Matrix) -> packed_linear.Packing:
        self._kept.append(matrix.order)
        return packed_linear.Packing.of(matrix, self._executor.panels_of(matrix))

    def _lower_recurrence(self, node: History | Scan) -> None:
        pool, (*inputs, output) = len(self._state_sizes), self._places(*node.inputs, node.output)
        self._state_sizes.append(node.state_size)
        if isinstance(node, History):
            self._add(lambda _: recurrences.history(), (pool, *inputs, output, *node.output.shape))
            return
        decay, is_delta_rule = node.inputs[3], len(inputs) > 4
        query, key, value, decays = inputs[:4]
        sizes = *decay.shape, decay.shape[0] // node.inputs[0].shape[0], *decay.strides
        record = recurrences.ScanRecord(
            pool, query, key, value, decays, inputs[-1], output, is_delta_rule, *sizes
        )
        self._need(4 * LANES * record.keys)
        self._add(lambda _: recurrences.scan(), record)

    def _matrix(self, matrix: Matrix, bias: Tensor | None) -> Panels:
        bias = None if bias is None else bias.contiguous()
        self._kept += [panels := self._executor.panels_of(matrix), bias]
        return Panels(panels.data_ptr(), 0 if bias is None else bias.data_ptr(), *matrix.shape[1:])


def _end_section(sections: list[_Section], last: Collective | Inject) -> None:
    sections[-1].last = last
    sections.append(_Section())


def _whole(buffer: Buffer) -> View:
    return View(buffer, 0, (buffer.size,), (1,))
