"""Records the PyTorch operations that depend on a token, as nodes of a program.

The operations get real tensors, whose values do not matter. A tensor is known by its storage, so
views and writes in place need no rules of their own. What depends on no token is simply computed.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from logprobe_workers.engine.kernels.program import (
    Buffer,
    Elementwise,
    Linear,
    Lookup,
    Matrix,
    Node,
    Operation,
    Reduction,
    View,
)
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.runners.stored_weights import StoredWeight, storage_of, stored

aten = torch.ops.aten

Rule = Callable[..., Any]  # takes the tracer, and then the operation's arguments

# They read only their argument's shape.
_FACTORIES = {
    getattr(aten, name)
    for kind in ("empty", "zeros", "ones", "full")
    for name in (f"{kind}_like", f"new_{kind}")
}
_ALIASES = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr)
_TYPES = (torch.float32, torch.complex64, torch.int64, torch.int32, torch.bool)


class Tracer(TorchDispatchMode):
    def __init__(self, rules: dict[Any, Rule], device: torch.device) -> None:
        """`rules` say, for an operation or one of its overloads, how to record it."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self._rules, self._device = rules, device
        # By storage, with a tensor that keeps its address from being used again.
        self._buffers: dict[int, tuple[Buffer, Tensor]] = {}
        self._matrices: dict[Hashable, Matrix] = {}
        self._numbers: dict[float, Buffer] = {}

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, packet = keywords or {}, operation.overloadpacket
        if any(kind not in (Tensor, StoredWeight) for kind in types):
            return NotImplemented  # a sharded tensor calls again, with its local part
        if packet in _FACTORIES or not self.is_traced([*arguments, *keywords.values()]):
            return operation(*arguments, **keywords)
        with self:
            if (rule := self._rules.get(packet, self._rules.get(operation))) is not None:
                return rule(self, *arguments, **keywords)
            if (result := operation.decompose(*arguments, **keywords)) is not NotImplemented:
                return result
            changes_view = torch.Tag.inplace_view in operation.tags
            name = packet.__name__
            if name.endswith("_") and not changes_view and hasattr(aten, name[:-1]):
                return arguments[0].copy_(getattr(aten, name[:-1])(*arguments, **keywords))
        is_view = operation.is_view or packet in _ALIASES or changes_view
        if not is_view or operation is aten.view.dtype:
            raise UnsupportedModelError(f"no kernel of ours does {packet}")
        return operation(*arguments, **keywords)

    def is_traced(self, value: Any) -> bool:
        """Whether the value, or any in a list, depends on the token."""
        if isinstance(value, list | tuple):
            return any(map(self.is_traced, value))
        return type(value) is Tensor and storage_of(value) in self._buffers

    def new(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """A contiguous tensor that depends on the token."""
        tensor = torch.zeros(tuple(shape), dtype=dtype, device=self._device)
        self._add_buffer(tensor)
        return tensor

    def parameter(self, name: str, values: Tensor) -> Tensor:
        """A stand-in for a vector that an adapter may replace. It is a constant, but what is
        computed from it is recorded."""
        constant = values.detach().to(torch.float32, copy=True)
        tensor = torch.zeros_like(constant)
        self._buffers[storage_of(tensor)] = Buffer(len(constant), constant, name), tensor
        return tensor

    def view(self, value: Tensor | float, shape: Sequence[int] | None = None) -> View:
        """Where the value lies, broadcast to the shape. A constant is copied as it is now."""
        if not isinstance(value, Tensor):
            if value not in self._numbers:
                number = torch.full((1,), value, dtype=torch.float32, device=self._device)
                self._numbers[value] = Buffer(1, number)
            return View(self._numbers[value], 0, tuple(shape or ()), (0,) * len(shape or ()))
        if value.is_complex():
            raise UnsupportedModelError("it computes with complex numbers")
        if self.is_traced(value):
            buffer = self._buffers[storage_of(value)][0]
        else:
            distinct = without_broadcast(stored(value))
            copy = torch.empty(distinct.shape, dtype=torch.float32, device=self._device)
            buffer = Buffer(copy.numel(), copy.copy_(distinct).flatten())
            value = copy.expand(value.shape)
        value = value if shape is None else value.expand(tuple(shape))
        return View(buffer, int(value.storage_offset()), tuple(value.shape), value.stride())

    def record(self, kind: Callable[..., Node], output: Tensor, *inputs: Tensor) -> Tensor:
        self.nodes.append(kind(self.view(output), tuple(map(self.view, inputs))))
        return output

    def elementwise(
        self, operation: Operation, dtype: torch.dtype, *inputs: Tensor | float
    ) -> Tensor:
        shape = torch.broadcast_shapes(*(x.shape for x in inputs if isinstance(x, Tensor)))
        output, views = self.new(shape, dtype), tuple(self.view(x, shape) for x in inputs)
        self.nodes.append(Elementwise(self.view(output), views, operation))
        return output

    def write(self, target: Tensor, source: Tensor | float) -> Tensor:
        """Copies into the target. If that was a constant, it depends on the token from now on."""
        if not self.is_traced(target):
            size = target.untyped_storage().nbytes() // target.itemsize
            before = self.view(whole := target.as_strided([size], [1], 0))
            self._add_buffer(whole)
            self.nodes.append(Elementwise(self.view(whole), (before,), "copy"))
        if isinstance(source, Tensor) and storage_of(source) == storage_of(target):
            source = source.clone()
        views = self.view(target), (self.view(source, target.shape),)
        self.nodes.append(Elementwise(*views, "copy"))
        return target

    def reduce(self, operation: Literal["sum", "max"], values: Tensor) -> Tensor:
        """Reduces the last axis."""
        output = self.new(values.shape[:-1], values.dtype)
        return self.record(partial(Reduction, operation=operation), output, _dense_rows(values))

    def linear(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, groups: Tensor | None = None
    ) -> Tensor:
        """rows [rows, depth], weight [groups, width, depth], bias [groups, width], groups [rows]"""
        if not weight.numel():
            raise UnsupportedModelError("it has a layer of size 0")
        if self.is_traced([weight, bias]):
            raise UnsupportedModelError("its weights depend on the token")
        bias = None if bias is None else stored(bias).to(torch.float32, copy=True).contiguous()
        kind = partial(Linear, matrix=self._matrix(weight), bias=bias)
        inputs = [_dense_rows(rows)] + ([] if groups is None else [groups.contiguous()])
        return self.record(kind, self.new((len(rows), weight.shape[1])), *inputs)

    def lookup(self, table: Tensor, index: Tensor) -> Tensor:
        """table [rows, size], index [1] -> [size]"""
        kind = partial(Lookup, matrix=self._matrix(table[None]))
        return self.record(kind, self.new(table.shape[1:]), index)

    def _matrix(self, weight: Tensor) -> Matrix:
        weight = stored(weight)
        strides = tuple(
            step for step, n in zip(weight.stride(), weight.shape, strict=True) if n > 1
        )
        key = storage_of(weight), weight.storage_offset(), weight.shape, strides
        if key not in self._matrices:
            self._matrices[key] = Matrix(weight)
        return self._matrices[key]

    def _add_buffer(self, whole: Tensor) -> None:
        if whole.dtype not in _TYPES:
            raise UnsupportedModelError(f"it computes in {whole.dtype}")
        size = whole.numel() * (2 if whole.is_complex() else 1)
        self._buffers[storage_of(whole)] = Buffer(size), whole


class RefusingReads(TorchFunctionMode):
    """Refuses the ways to read a traced value that are no operation, and so escape the tracer."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function in _READS and self._tracer.is_traced(arguments):
            raise UnsupportedModelError("its code reads a token's values in Python")
        return function(*arguments, **(keywords or {}))


def without_broadcast(values: Tensor) -> Tensor:
    """The view with length 1 on each axis that only repeats its values."""
    return values[tuple(slice(None if stride else 1) for stride in values.stride())]


def _dense_rows(values: Tensor) -> Tensor:
    return values if values.stride(-1) == 1 or values.shape[-1] == 1 else values.contiguous()
