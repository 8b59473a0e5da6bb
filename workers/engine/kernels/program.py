"""A model's arithmetic for one token, as a list of stages that a device's kernels run.

Every shape is fixed, and no stage has an axis of tokens: a kernel repeats it for each token of a
step. So nothing in a token's arithmetic can follow the size of the step or its place there.
All values are float32; integers and booleans are the floats that equal them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import prod
from typing import Literal

import torch
from torch import Tensor

from logprobe_workers.checkpoints.packing.tensor import PackedTensor, plain
from logprobe_workers.checkpoints.packing.weights import Layout, PackedWeights

# `maximum` and `minimum` keep a NaN of their first input. `where` takes its second input where the
# first is not 0. `softplus` is log(1 + exp(x)).
Unary = Literal["copy", "exp", "log", "sqrt", "sigmoid", "tanh", "erf", "softplus", "sin", "cos"]
Binary = Literal["add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "equal"]
Operation = Unary | Binary | Literal["where"]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Floats that each token has for itself or, with a `constant`, that all tokens share."""

    size: int
    constant: Tensor | None = None  # float32 [size], on the model's device
    parameter: str = ""  # the name of a constant that a token's adapter may replace, in `Rows`


@dataclass(frozen=True)
class View:
    """A strided part of a buffer. A stride of 0 broadcasts."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.shape)


class Matrix:
    """Weights [groups, width, depth], packed or of any float type, until a kernel lays them out."""

    def __init__(self, *parts: Tensor) -> None:
        """The parts, which have one `kind`, are joined along the width."""
        self.parts = [part if _is_packed_by_rows(part) else plain(part) for part in parts]
        first = self.parts[0]
        self.dtype = first.dtype
        self.shape = len(first), sum(part.shape[1] for part in parts), first.shape[2]
        self.layout: Layout | None = None
        self.order: Tensor | None = None  # int32 [groups, depth]: the input that each code meets
        if isinstance(first, PackedTensor):
            rows = packed_rows(first)
            self.layout, self.order = rows.layout, rows.group_orders(len(first))

    @property
    def kind(self) -> Hashable:
        order = None if self.order is None else self.order.cpu().numpy().tobytes()
        return self.dtype, self.layout, order

    def take(self) -> Tensor:
        """Returns the weights, with any strides, and lets go of them, so none is held twice. With
        a `layout` they have `packed_rows`."""
        parts, self.parts = self.parts, []
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def packed_rows(weights: Tensor) -> PackedWeights:
    """The rows [groups * width] of the weights of a `Matrix` that has a layout."""
    assert isinstance(weights, PackedTensor)
    rows = weights.packed_rows()
    assert rows is not None
    return rows


def _is_packed_by_rows(weights: Tensor) -> bool:
    """Whether the codes run along the summed axis, in one order for each group."""
    if not isinstance(weights, PackedTensor) or (rows := weights.packed_rows()) is None:
        return False
    return rows.order is None or rows.group_orders(len(weights)) is not None


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Several may write parts of one buffer, and a later one may overwrite it."""

    output: View
    inputs: tuple[View, ...]


@dataclass(frozen=True, eq=False)
class Elementwise(Node):
    """The inputs have the output's shape, and do not overlap it."""

    operation: Operation


@dataclass(frozen=True, eq=False)
class Reduction(Node):
    """Reduces the last axis of its input, which is contiguous. The output lacks that axis."""

    operation: Literal["sum", "max"]


@dataclass(frozen=True, eq=False)
class Rows:
    """A run of operations on a token's own values, which one kernel can do."""

    nodes: tuple[Elementwise | Reduction, ...]


@dataclass(frozen=True)
class Projection:
    """The columns of a `Linear` that are one of the model's layers, which an adapter may change."""

    path: str
    first: int
    width: int


@dataclass(frozen=True, eq=False)
class Linear(Node):
    """A contiguous output [rows, width] from an input [rows, depth], whose last axis is contiguous.

    A second input [rows], also contiguous, chooses each row's group of weights, such as an expert.
    A row whose group does not exist gives zeros.
    """

    matrix: Matrix
    bias: Tensor | None  # float32 [groups, width]
    projections: tuple[Projection, ...] = ()  # only with one row and one group


@dataclass(frozen=True, eq=False)
class Lookup(Node):
    """The row [depth] of a matrix with one group that the input [1] names, clamped to its width.
    A tied output head has the same `Matrix`."""

    matrix: Matrix
    path: str = ""  # of the model's embedding that it is, which an adapter may change


@dataclass(frozen=True)
class AttentionRule:
    """How one layer turns query-key products into weights."""

    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None


@dataclass(frozen=True, eq=False)
class Attend(Node):
    """Attention, on a query [heads, dim], a key and a value [kv heads, dim], all contiguous."""

    layer: int  # its place among the pass's attention calls
    rule: AttentionRule


@dataclass(frozen=True, eq=False)
class History(Node):
    """The inputs [channels] of the sequence's last tokens, as [length, channels], with this token's
    last. Both are contiguous. Its state is the output without its first row."""

    @property
    def state_size(self) -> int:
        return self.output.size - self.inputs[0].size


@dataclass(frozen=True, eq=False)
class Scan(Node):
    """One token's step of a linear recurrence, with a state S [keys, values] for each head:

        S *= decay
        S += outer(key, value), or with a `beta`: outer(key, beta * (value - key @ S))
        output = query @ S

    The inputs are query and key [groups, keys], each group serving as many heads in a row; value
    [heads, values]; decay [heads, keys, values], whose last stride is 0 or 1; and for the delta
    rule, beta [heads]. All but the decay are contiguous, and so is the output [heads, values].
    """

    @property
    def state_size(self) -> int:
        return self.inputs[3].size


@dataclass(frozen=True, eq=False)
class Collective(Node):
    """An exchange between tensor-parallel ranks, on contiguous views."""

    exchange: Callable[[Tensor], Tensor]  # [tokens, input size] -> [tokens, output size]


@dataclass(frozen=True, eq=False)
class Inject(Node):
    """Puts an image's features into its tokens' contiguous output, which is also its input. Other
    tokens keep theirs, so a step without an image skips it."""

    level: int  # the row of a token's features: 0 replaces the output, and any other is added


Stage = Rows | Linear | Lookup | Attend | History | Scan | Collective | Inject


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    output: Buffer

    @property
    def nodes(self) -> list[Node]:
        return [node for stage in self.stages for node in nodes_of(stage)]

    @property
    def state_bytes(self) -> int:
        """The size of a sequence's recurrent state."""
        return 4 * sum(x.state_size for x in self.stages if isinstance(x, History | Scan))

    def lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        """The first and the last stage that uses each buffer but the constants. The inputs begin
        before the first stage, and the output ends after the last."""
        spans = dict.fromkeys(self.inputs, (-1, -1))
        for number, stage in enumerate(self.stages):
            for node in nodes_of(stage):
                for buffer in buffers_of(node):
                    spans[buffer] = spans.get(buffer, (number,))[0], number
        return spans | {self.output: (spans[self.output][0], len(self.stages))}


def nodes_of(stage: Stage) -> tuple[Node, ...]:
    return stage.nodes if isinstance(stage, Rows) else (stage,)


def buffers_of(node: Node) -> list[Buffer]:
    """The buffers that the node reads or writes, without the constants."""
    return [view.buffer for view in (*node.inputs, node.output) if view.buffer.constant is None]


def merged_axes(*views: View) -> list[View]:
    """The same views, which have one shape, with as few axes as serve all, but at least one."""
    axes: list[list[int]] = []  # the length, and then each view's stride
    for length, *strides in zip(views[0].shape, *(view.strides for view in views), strict=True):
        if length == 1:
            continue
        if axes and axes[-1][1:] == [length * stride for stride in strides]:
            length *= axes.pop()[0]
        axes.append([length, *strides])
    shape, *all_strides = zip(*axes or [[1] * (1 + len(views))], strict=True)
    pairs = zip(views, all_strides, strict=True)
    return [View(view.buffer, view.offset, shape, strides) for view, strides in pairs]
