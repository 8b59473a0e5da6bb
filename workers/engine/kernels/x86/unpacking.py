"""Generates the machine code that reads one layout of packed weights.

A panel holds LANES rows of `PackedWeights`, with the rows as the last axis: first each factor as
[groups, LANES], and then the words as [words, LANES]. The code is only two short loops, so it is
compiled at every start, and the kernels that call it are compiled once for all layouts.
"""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from math import ceil
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from logprobe_workers.checkpoints.packing.codes import BLOCK, TABLES, Encoding
from logprobe_workers.checkpoints.packing.weights import LEAST_SPAN, Layout
from logprobe_workers.engine.kernels.x86.panels import BLOCK_ROWS, PARTIAL_SUM
from logprobe_workers.engine.kernels.x86.simd import FEATURES, LANES, broadcast, call_function

LINE = 64  # bytes
PREFETCH_COLUMNS = 2 * PARTIAL_SUM  # beyond those in use

_WORD, _INT, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
# AVX-512 looks up in one or two registers of 16 floats, and AVX2 in one of 8.
_HAS_WIDE_TABLES = LANES == 32 and FEATURES.issuperset(["+avx512f"])
_REGISTER = 16 if _HAS_WIDE_TABLES else 8
_ELEMENTS = {
    torch.int8: ir.IntType(8),
    torch.uint8: ir.IntType(8),
    torch.float16: ir.HalfType(),
    torch.bfloat16: ir.IntType(16),
    torch.float32: _FLOAT,
}


class Functions(NamedTuple):
    """Addresses of C functions, all of whose arguments are int64. Depths are whole blocks."""

    # (panel, depth, first column, columns, target): writes float32 [columns, LANES]
    unpack: int
    # (panel, depth, the first row of a gathered block, totals): adds their product to [LANES]
    multiply_row: int


def functions_for(layout: Layout) -> Functions:
    with global_compiler_lock:
        library = _compiled(layout)
        return Functions(*map(library.get_pointer_to_function, _names(layout)))


@cache
def _compiled(layout: Layout) -> Any:
    library = cpu_target.target_context.codegen().create_library("unpacking")
    module = library.create_ir_module("unpacking")
    bodies: list[tuple[Callable[..., None], int]] = [(_unpack, 5), (_multiply_row, 4)]
    for name, (emit, count) in zip(_names(layout), bodies, strict=True):
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD] * count), name)
        builder = ir.IRBuilder(function.append_basic_block())
        emit(_Panel(builder, layout, *function.args[:2]), *function.args[2:])
        builder.ret_void()
    library.add_ir_module(module)
    library.finalize()
    return library


def _names(layout: Layout) -> list[str]:
    return [f"{name} {LANES} {layout}" for name in Functions._fields]


class _Panel:
    """Emits the reading of a panel."""

    def __init__(self, builder: Any, layout: Layout, start: Any, depth: Any) -> None:
        self.builder, self.depth, self._layout = builder, depth, layout
        self.bits = layout.encoding.bits
        self._factors, end = [], start
        for dtype, span in layout.scales + layout.offsets:
            self._factors.append((end, dtype, span))
            groups = builder.udiv(builder.add(depth, _WORD(span - 1)), _WORD(span))
            end = self.moved(end, groups, LANES * dtype.itemsize)
        self._words = builder.and_(builder.add(end, _WORD(LINE - 1)), _WORD(-LINE))

    def moved(self, address: Any, count: Any, size: int) -> Any:
        count = _WORD(count) if isinstance(count, int) else count
        return self.builder.add(address, self.builder.mul(count, _WORD(size)))

    def pointer(self, address: Any, kind: Any) -> Any:
        return self.builder.inttoptr(address, kind.as_pointer())

    def fma(self, *values: Any) -> Any:
        return call_function(self.builder, f"llvm.fma.v{LANES}f32", _FLOATS, *values)

    def upcoming(self, column: Any, columns: int) -> list[Any]:
        """The cache lines to prefetch for so many columns. They run on into the next panel."""
        layout = self._layout
        factor_bits = sum(8 * x.itemsize / span for x, span in layout.scales + layout.offsets)
        size = ceil((self.bits + factor_bits) * LANES / 8)  # of a column
        first, ahead = self.moved(self._words, column, size), PREFETCH_COLUMNS * size
        return [self.moved(first, line, 1) for line in range(ahead, ahead + columns * size, LINE)]

    def prefetch(self, address: Any) -> None:
        byte = self.pointer(address, ir.IntType(8))
        call_function(self.builder, "llvm.prefetch.p0", ir.VoidType(), byte, *map(_INT, (0, 3, 1)))

    def weights(self, column: Any) -> Iterator[Any]:
        """The block of weights from that column on, a vector for each column."""
        builder, layout, encoding = self.builder, self._layout, self._layout.encoding
        is_looked_up = encoding.kind in TABLES or (_HAS_WIDE_TABLES and encoding.bits <= 5)
        words = self.moved(self._words, column, encoding.bits * LANES // 8)
        for place, code in enumerate(self._codes(words)):
            if place % LEAST_SPAN == 0:
                factors = [self._factor(*factor, column, place) for factor in self._factors]
                scale, added = reduce(builder.fmul, factors[: len(layout.scales)]), None
                if layout.offsets:
                    added = builder.fneg(reduce(builder.fmul, factors[len(layout.scales) :]))
                elif encoding.zero and not is_looked_up:  # a power of two, so this is exact
                    added = builder.fmul(scale, _FLOATS(-float(encoding.zero)))
            if is_looked_up:
                value = _looked_up(builder, encoding, code)
            elif encoding.kind == "e4m3":
                value = self._e4m3(code)
            else:
                value = builder.sitofp(builder.and_(code, _INTS(2**encoding.bits - 1)), _FLOATS)
            yield builder.fmul(value, scale) if added is None else self.fma(value, scale, added)

    def _codes(self, words: Any) -> Iterator[Any]:
        """Each code of a block in the lowest bits of a word, whose other bits may be anything."""
        builder, bits = self.builder, self.bits

        @cache
        def word(number: int) -> Any:
            return builder.load(self.pointer(self.moved(words, number, 4 * LANES), _INTS), align=4)

        for number, shift in (divmod(place * bits, 32) for place in range(BLOCK)):
            code = builder.lshr(word(number), _INTS(shift))
            if shift + bits > 32:
                code = builder.or_(code, builder.shl(word(number + 1), _INTS(32 - shift)))
            yield code

    def _factor(self, start: Any, dtype: torch.dtype, span: int, column: Any, place: int) -> Any:
        builder = self.builder
        group = builder.add(builder.udiv(column, _WORD(span)), _WORD(place // span))
        at = self.moved(start, group, LANES * dtype.itemsize)
        values = builder.load(self.pointer(at, ir.VectorType(_ELEMENTS[dtype], LANES)), align=1)
        if dtype == torch.bfloat16:
            return builder.bitcast(builder.shl(builder.zext(values, _INTS), _INTS(16)), _FLOATS)
        widen = {torch.int8: builder.sitofp, torch.uint8: builder.uitofp}.get(dtype, builder.fpext)
        return widen(values, _FLOATS)

    def _e4m3(self, code: Any) -> Any:
        """Widens FP8 without a subnormal float32, which is slow on some CPUs."""
        builder = self.builder
        fields = builder.shl(builder.and_(code, _INTS(0x7F)), _INTS(20))
        normal = builder.bitcast(builder.add(fields, _INTS(127 - 7 << 23)), _FLOATS)
        # With an exponent field of 0 there is no leading 1, and only then is this the smaller.
        subnormal = self.fma(normal, _FLOATS(2.0), _FLOATS(-(2.0**-6)))
        size = builder.select(builder.fcmp_ordered("<", subnormal, normal), subnormal, normal)
        sign = builder.and_(builder.shl(code, _INTS(24)), _INTS(-(2**31)))
        return builder.bitcast(builder.or_(builder.bitcast(size, _INTS), sign), _FLOATS)


def _looked_up(builder: Any, encoding: Encoding, code: Any) -> Any:
    """The codes' values from a table in registers. The instructions read only the low bits."""
    count = 2**encoding.bits
    table = TABLES.get(encoding.kind) or [number - encoding.zero for number in range(count)]
    floats, integers = ir.VectorType(_FLOAT, _REGISTER), ir.VectorType(_INT, _REGISTER)
    low, high = (
        floats([float(table[(first + place) % count]) for place in range(_REGISTER)])
        for first in (0, _REGISTER)
    )

    def look_up(indices: Any) -> Any:
        if count <= _REGISTER:
            return call_function(builder, "llvm.x86.avx512.permvar.sf.512", floats, low, indices)
        if _HAS_WIDE_TABLES:
            name = "llvm.x86.avx512.vpermi2var.ps.512"
            return call_function(builder, name, floats, low, indices, high)
        name = "llvm.x86.avx2.permps"
        both = (call_function(builder, name, floats, half, indices) for half in (high, low))
        is_high = builder.icmp_signed("<", builder.shl(indices, integers(28)), integers(0))
        return builder.select(is_high, *both)

    return _by_registers(builder, look_up, code)


def _by_registers(builder: Any, function: Callable[[Any], Any], vector: Any) -> Any:
    def shuffled(left: Any, right: Any, places: range) -> Any:
        return builder.shuffle_vector(left, right, ir.VectorType(_INT, len(places))(list(places)))

    if (count := vector.type.count) == _REGISTER:
        return function(vector)
    halves = (shuffled(vector, vector, range(at, at + count // 2)) for at in (0, count // 2))
    low, high = (_by_registers(builder, function, half) for half in halves)
    return shuffled(low, high, range(count))


def _unpack(panel: _Panel, first: Any, columns: Any, target: Any) -> None:
    builder = panel.builder
    with cgutils.for_range_slice(builder, _WORD(0), columns, _WORD(BLOCK)) as (done, _):
        block = panel.moved(target, done, 4 * LANES)
        for place, weights in enumerate(panel.weights(builder.add(first, done))):
            builder.store(weights, panel.pointer(panel.moved(block, place, 4 * LANES), _FLOATS), 4)


def _multiply_row(panel: _Panel, row: Any, totals: Any) -> None:
    """Sums as `panels.add_tile` does. Each term of a partial sum waits for the one before. So whole
    sums go in pairs, unless the codes are so wide that memory is slower still."""
    builder = panel.builder
    paired = builder.sub(panel.depth, builder.urem(panel.depth, _WORD(2 * PARTIAL_SUM)))
    in_pairs = [(2, _WORD(0), paired), (1, paired, panel.depth)]
    for count, start, stop in in_pairs if panel.bits <= 5 else [(1, _WORD(0), panel.depth)]:
        with cgutils.for_range_slice(builder, start, stop, _WORD(count * PARTIAL_SUM)) as (
            begin,
            _,
        ):
            _add_partial_sums(panel, count, begin, row, panel.pointer(totals, _FLOATS))


def _add_partial_sums(panel: _Panel, count: int, begin: Any, row: Any, totals: Any) -> None:
    builder = panel.builder
    sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(count)]
    left, most = builder.sub(panel.depth, begin), _WORD(PARTIAL_SUM)
    length = builder.select(builder.icmp_signed("<", left, most), left, most)

    def terms(first: Any, done: Any) -> Iterator[tuple[Any, Any]]:
        inputs = panel.moved(panel.moved(row, first, 4 * BLOCK_ROWS), done, 4)
        for place, weights in enumerate(panel.weights(builder.add(first, done))):
            factor = builder.load(panel.pointer(panel.moved(inputs, place, 4), _FLOAT))
            yield broadcast(builder, factor), weights

    with cgutils.for_range_slice(builder, _WORD(0), length, _WORD(BLOCK)) as (done, _):
        lines = panel.upcoming(panel.moved(begin, done, count), count * BLOCK)
        blocks = (terms(panel.moved(begin, number, PARTIAL_SUM), done) for number in range(count))
        for place, each in enumerate(zip(*blocks, strict=True)):
            for line in lines[len(lines) * place // BLOCK : len(lines) * (place + 1) // BLOCK]:
                panel.prefetch(line)
            for total, term in zip(sums, each, strict=True):
                builder.store(_in_order(builder, panel.fma(*term, builder.load(total))), total)
    parts = map(builder.load, sums)
    builder.store(reduce(builder.fadd, parts, builder.load(totals, align=4)), totals, 4)


def _in_order(builder: Any, vector: Any) -> Any:
    """The vector, behind an empty instruction across which LLVM moves no access to memory. It would
    otherwise gather the prefetches in one burst, and load so early that registers spill."""

    def fence(register: Any) -> Any:
        kind = ir.FunctionType(register.type, [register.type])
        return builder.asm(kind, "", "=v,0,~{memory}", [register], side_effect=True)

    return _by_registers(builder, fence, vector)
