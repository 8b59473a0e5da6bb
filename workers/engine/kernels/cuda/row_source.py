"""Writes the Triton source of a `Rows` stage. One program does all of a token's operations.

A value that no other stage reads is computed where it is used, if that is cheap, or kept in a
register, if it is one number. Others go through memory, with a barrier before they are used.
Buffers are named in order of appearance, so a model's layers have the same source.
"""

from collections import Counter
from collections.abc import Iterator, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from triton import next_power_of_2

from logprobe_workers.engine.kernels.program import (
    Buffer,
    Elementwise,
    Node,
    Reduction,
    View,
    merged_axes,
)

_EXPRESSIONS = {
    "copy": "{0}",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "sigmoid": "tl.sigmoid({0})",
    "tanh": "tanh({0})",
    "erf": "tl.erf({0})",
    "softplus": "softplus({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "tl.div_rn({0}, {1})",
    "maximum": "tl.where({0} < {1}, {1}, {0})",
    "minimum": "tl.where({1} < {0}, {1}, {0})",
    "less": "({0} < {1}).to(tl.float32)",
    "equal": "({0} == {1}).to(tl.float32)",
    "where": "tl.where({0} != 0, {1}, {2})",
}
# Roughly in instructions. Other operations, and loads, cost 1.
_COSTS = dict.fromkeys(["exp", "sqrt", "sigmoid", "divide"], 6)
_COSTS |= dict.fromkeys(["log", "tanh", "erf", "softplus", "sin", "cos"], 30)
_MOST_REPEATED = 24  # the cost of a value that is computed more than once
_MOST_NESTED = 200  # the cost of any value that is not stored, which bounds the recursion
_WARP_NUMBERS = 512  # that a warp takes at a time
_MOST_WARPS = 16

Index = str | int  # a place in a view or a buffer: a variable of the source, or a constant


@dataclass(frozen=True, eq=False)
class Cut(Node):
    """Cuts its input [rows, depth] into `Pieces`. The output is a whole buffer [rows, padded
    depth], whose bytes hold the numbers."""

    scales: Buffer  # [rows]


@dataclass(frozen=True)
class Source:
    text: str  # of a function `rows`, which takes the buffers, the adapters' and `PIECES`
    buffers: tuple[Buffer, ...]  # [tokens, size], or the constant. A `Cut`'s is float16.
    warps: int
    # Of the buffers, those that an adapter may replace. If there are any, the function takes the
    # tokens' `tables`, and each one's word there.
    parameters: tuple[Buffer, ...]


def write_source(nodes: list[Node], private: Set[Buffer]) -> Source:
    """`private` are the buffers that no other stage uses."""
    writer = _Writer(nodes, private)
    for node in nodes:
        if node.output.size and node.output.buffer not in writer.inlined:
            writer.write(node)
    return writer.source()


def _inlined(nodes: list[Node], private: Set[Buffer]) -> dict[Buffer, Elementwise]:
    """The nodes to compute where they are used, by their outputs."""
    writes = Counter(node.output.buffer for node in nodes)
    last_writes = {node.output.buffer: place for place, node in enumerate(nodes)}
    reads: Counter[Buffer] = Counter()
    for node in nodes:
        for view in node.inputs:
            reads[view.buffer] += view.size * (2 if isinstance(node, Cut) else 1)
    inlined, costs = {}, dict[Buffer, int]()
    for place, node in enumerate(nodes):
        buffer = node.output.buffer
        if not (isinstance(node, Elementwise) and buffer in private and writes[buffer] == 1):
            continue
        cost = _COSTS.get(node.operation, 1) + sum(costs.get(x.buffer, 1) for x in node.inputs)
        is_cheap = cost <= (_MOST_NESTED if reads[buffer] <= buffer.size else _MOST_REPEATED)
        inputs_last = all(last_writes.get(view.buffer, -1) < place for view in node.inputs)
        if is_cheap and inputs_last and buffer.size > 1 and is_whole(node.output):
            inlined[buffer], costs[buffer] = node, cost
    return inlined


def is_whole(view: View) -> bool:
    """Whether the view is all of its buffer, in order."""
    [merged] = merged_axes(view)
    return (merged.offset, merged.shape, merged.strides) == (0, (view.buffer.size,), (1,))


class _Writer:
    def __init__(self, nodes: list[Node], private: Set[Buffer]) -> None:
        self.inlined = _inlined(nodes, private)
        self._private = private
        largest = max(view.size for node in nodes for view in (node.output, *node.inputs))
        self._warps = min(max(next_power_of_2(largest) // _WARP_NUMBERS, 1), _MOST_WARPS)
        self._names: dict[Buffer, str] = {}
        self._registers: dict[Buffer, str] = {}
        self._halves: set[Buffer] = set()
        self._lines: list[str] = []
        self._depth = 1
        self._known: dict[str, str] = {}  # the variable that holds each expression
        self._mask = "None"
        self._read: set[Buffer] = set()  # in memory, since the last barrier
        self._written: set[Buffer] = set()

    def source(self) -> Source:
        words = {x: f"word_of_{name}" for x, name in self._names.items() if x.parameter}
        arguments = [*self._names.values(), *["tables"] * bool(words), *words.values()]
        lines = [f"def rows({', '.join(arguments)}, PIECES: tl.constexpr):"]
        lines.append("    token = tl.program_id(0).to(tl.int64)")
        for buffer, name in self._names.items():
            if buffer.constant is None:
                lines.append(
                    f"    {name} += token * {buffer.size * (1 + (buffer in self._halves))}"
                )
            elif buffer in words:
                lines.append(f"    {name} += to_own(tables, token, {words[buffer]})")
        text = "\n".join([*lines, *self._lines, ""])
        return Source(text, tuple(self._names), self._warps, tuple(words))

    def write(self, node: Node) -> None:
        reads, output = set(self._leaves(node)), node.output.buffer
        if self._written & (reads | {output}) or output in self._read:
            self._line("tl.debug_barrier()")
            self._read, self._written = set(), set()
        self._known = {}
        if isinstance(node, Elementwise):
            self._write_elementwise(node)
        elif isinstance(node, Reduction):
            self._write_reduction(node)
        else:
            assert isinstance(node, Cut)
            self._write_cut(node)
        self._read |= reads
        self._written |= {output} - self._registers.keys()

    def _leaves(self, node: Node) -> Iterator[Buffer]:
        for view in node.inputs:
            if view.buffer in self.inlined:
                yield from self._leaves(self.inlined[view.buffer])
            elif view.buffer not in self._registers:
                yield view.buffer

    def _write_elementwise(self, node: Elementwise) -> None:
        size = node.output.size
        with self._over(size, self._tile(size)) as index:
            self._store(node.output, index, self._compute(node, index))

    def _write_reduction(self, node: Reduction) -> None:
        [values] = node.inputs
        with self._over_rows(values) as row:
            self._store(node.output, row, self._reduce(values, row, node.operation))

    def _write_cut(self, node: Cut) -> None:
        [values], (_, padded_depth) = node.inputs, node.output.shape
        self._halves.add(node.output.buffer)
        with self._over_rows(values) as row:
            scale = self._let(f"scale_for({self._reduce(values, row, 'max', 'tl.abs({})')})")
            self._line(f"tl.store({self._name(node.scales)} + {row}, {scale}, {self._mask})")
            with self._over_columns(values, row, padded_depth) as (column, value, stored):
                target = f"{self._name(node.output.buffer)} + {row} * {2 * padded_depth} + {column}"
                numbers = self._masked(value, "0.0")
                arguments = target, numbers, scale, stored, str(padded_depth), "PIECES"
                self._line(f"store_pieces({', '.join(arguments)})")

    def _reduce(self, values: View, row: Index, operation: str, term: str = "{}") -> str:
        start, join = (
            ("0.0", "{} + {}") if operation == "sum" else ("float('-inf')", "tl.maximum({}, {})")
        )
        shape = list(self._row_tile(values))[isinstance(row, int) :]
        total = self._assign(f"tl.full({shape}, {start}, tl.float32)")
        with self._over_columns(values, row, values.shape[-1]) as (_, value, _):
            self._line(f"{total} = {join.format(total, self._masked(term.format(value), start))}")
        axis = "0" if isinstance(row, int) else "1, keep_dims=True"
        return self._assign(f"tl.{operation}({total}, {axis})")

    def _tile(self, size: int) -> int:
        return int(min(next_power_of_2(size), self._warps * _WARP_NUMBERS))

    def _row_tile(self, values: View) -> tuple[int, int]:
        columns, rows = self._tile(values.shape[-1]), values.size // values.shape[-1]
        return min(self._tile(rows), self._warps * _WARP_NUMBERS // columns), columns

    @contextmanager
    def _over(self, size: int, tile: int, axis: str = "") -> Iterator[Index]:
        """A context in which lines are run for all places below `size`, a tile at a time."""
        if size == 1 and not axis:
            yield 0
            return
        outer = self._depth, self._mask, dict(self._known)
        places = f"tl.arange(0, {tile}){axis}"
        if size > tile:
            first = f"first{len(self._lines)}"
            self._line(f"for {first} in range(0, {size}, {tile}):")
            self._depth, places = self._depth + 1, f"{first} + {places}"
        index = self._assign(places)
        if size % tile:
            self._narrow(f"{index} < {size}")
        yield index
        self._depth, self._mask, self._known = outer

    def _over_rows(self, values: View) -> AbstractContextManager[Index]:
        rows = values.size // values.shape[-1]
        return self._over(rows, self._row_tile(values)[0], "[:, None]" if rows > 1 else "")

    @contextmanager
    def _over_columns(
        self, values: View, row: Index, size: int
    ) -> Iterator[tuple[Index, str, str]]:
        """Gives the columns, their values, and the mask of those below `size`."""
        depth, axis = values.shape[-1], "[:]" if isinstance(row, int) else "[None, :]"
        with self._over(size, self._row_tile(values)[1], axis) as column:
            mask = self._mask
            if depth < size:
                self._narrow(f"{column} < {depth}")
            index = column if row == 0 else self._let(f"{row} * {depth} + {column}")
            yield column, self._value(values, index), mask

    def _narrow(self, test: str) -> None:
        self._mask = self._assign(test if self._mask == "None" else f"{self._mask} & ({test})")

    def _masked(self, value: str, other: str) -> str:
        return value if self._mask == "None" else f"tl.where({self._mask}, {value}, {other})"

    def _compute(self, node: Elementwise, index: Index) -> str:
        inputs = [self._value(view, index) for view in node.inputs]
        return self._let(_EXPRESSIONS[node.operation].format(*inputs))

    def _value(self, view: View, index: Index) -> str:
        if view.buffer in self._registers:
            return self._registers[view.buffer]
        offset = self._offset(view, index)
        if view.buffer in self.inlined:
            return self._compute(self.inlined[view.buffer], offset)
        mask = "None" if isinstance(offset, int) else self._mask
        return self._let(f"tl.load({self._name(view.buffer)} + {offset}, {mask})")

    def _store(self, view: View, index: Index, value: str) -> None:
        if view.buffer.size == 1 and view.buffer in self._private:
            self._registers[view.buffer] = value
        else:
            target = f"{self._name(view.buffer)} + {self._offset(view, index)}"
            self._line(f"tl.store({target}, {value}, {self._mask})")

    def _offset(self, view: View, index: Index) -> Index:
        """Where in its buffer the view has the element that comes at `index` in row-major order."""
        [view], inner, constant, terms = merged_axes(view), view.size, view.offset, []
        for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            inner //= length
            if isinstance(index, int):
                constant += index // inner % length * stride
            elif stride:
                term = index if inner == 1 else f"{index} // {inner}"
                term = term if axis == 0 else f"{term} % {length}"
                terms.append(term if stride == 1 else f"{term} * {stride}")
        if not terms:
            return constant
        return self._let(" + ".join(terms + [str(constant)] * (constant != 0)))

    def _name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"buffer{len(self._names)}")

    def _let(self, expression: str) -> str:
        if not (expression.isidentifier() or expression in self._known):
            self._known[expression] = self._assign(expression)
        return self._known.get(expression, expression)

    def _assign(self, expression: str) -> str:
        self._line(f"{(name := f'value{len(self._lines)}')} = {expression}")
        return name

    def _line(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)
