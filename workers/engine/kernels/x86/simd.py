"""A vector type for numba, so that a kernel decides what stays in registers.

A vector is two registers wide. A tile is a tuple of vectors. Nothing here checks bounds.
numba has no 16-bit floats, so a pointer to int16 stands for float16, and to uint16 for bfloat16.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
_HAS_AVX512 = "+avx512f" in FEATURES
LANES = 32 if _HAS_AVX512 else 16
TILE_ROWS = 12 if _HAS_AVX512 else 6  # as many vectors as leave registers for the operands
SQUARE = LANES // 2  # the floats of a register

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _Vector) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR = _Vector()


def _emits(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Any]:
    return signature, lambda _context, builder, _signature, values: emit(builder, *values)


def call_function(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emits a call of an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _fma(builder: Any, *values: Any) -> Any:
    return call_function(builder, f"llvm.fma.v{LANES}f32", _FLOATS, *values)


def broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _vector_at(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer())


@intrinsic
def address(_: Any, array: Any) -> Any:
    """A pointer to the first element. The caller keeps the array alive."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def offset(_: Any, pointer: Any, elements: Any) -> Any:
    return _emits(pointer(pointer, types.int64), lambda builder, at, by: builder.gep(at, [by]))


@intrinsic
def pointer_like(_: Any, like: Any, number: Any) -> Any:
    """The pointer with that address, and the type of another pointer or of a scalar."""
    kind = like if isinstance(like, types.CPointer) else types.CPointer(like)

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[1], context.get_value_type(kind))

    return kind(like, types.int64), emit


def _widened(builder: Any, dtype: Any, values: Any) -> Any:
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(values, _HALVES), _FLOATS)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(values, _INTS), _INTS(16)), _FLOATS)
    return values


def _narrowed(builder: Any, dtype: Any, values: Any) -> Any:
    """Rounds to the nearest, and ties to even."""
    if dtype == types.int16:
        return builder.bitcast(builder.fptrunc(values, _HALVES), _SHORTS)
    if dtype == types.uint16:
        bits = builder.bitcast(values, _INTS)
        half = builder.add(builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1)), _INTS(0x7FFF))
        is_nan = builder.fcmp_unordered("uno", values, values)
        rounded = builder.select(is_nan, _INTS(0x7FC00000), builder.add(bits, half))
        return builder.trunc(builder.lshr(rounded, _INTS(16)), _SHORTS)
    return values


def _first_lanes(builder: Any, count: Any) -> Any:
    counts = broadcast(builder, builder.trunc(count, _INT))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), counts)


def _masked(verb: str, pointer: Any) -> str:
    return f"llvm.masked.{verb}.v{LANES}{'f32' if pointer.dtype == types.float32 else 'i16'}.p0"


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    """Loads a vector as float32."""

    def emit(builder: Any, at: Any) -> Any:
        return _widened(builder, pointer.dtype, builder.load(_vector_at(builder, at), align=2))

    return _emits(_VECTOR(pointer), emit)


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def emit(builder: Any, at: Any, value: Any) -> None:
        builder.store(_narrowed(builder, pointer.dtype, value), _vector_at(builder, at), align=2)

    return _emits(types.void(pointer, _VECTOR), emit)


@intrinsic
def load_masked(_: Any, pointer: Any, count: Any) -> Any:
    """Loads only the first `count` lanes. The others are 0."""

    def emit(builder: Any, at: Any, lanes: Any) -> Any:
        at = _vector_at(builder, at)
        kind, mask = at.type.pointee, _first_lanes(builder, lanes)
        values = call_function(
            builder, _masked("load", pointer), kind, at, _INT(2), mask, kind(None)
        )
        return _widened(builder, pointer.dtype, values)

    return _emits(_VECTOR(pointer, types.int64), emit)


@intrinsic
def store_masked(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    def emit(builder: Any, at: Any, value: Any, lanes: Any) -> None:
        operands = _narrowed(builder, pointer.dtype, value), _vector_at(builder, at), _INT(2)
        mask = _first_lanes(builder, lanes)
        call_function(builder, _masked("store", pointer), ir.VoidType(), *operands, mask)

    return _emits(types.void(pointer, _VECTOR, types.int64), emit)


@intrinsic
def load_pair(_: Any, pointer: Any) -> Any:
    """Loads two vectors. In bfloat16 they are interleaved: so they widen quickly, and AMX takes
    them as they are."""

    def emit(builder: Any, at: Any) -> Any:
        if pointer.dtype == types.uint16:
            both = builder.load(builder.bitcast(at, _INTS.as_pointer()), align=2)
            halves = builder.shl(both, _INTS(16)), builder.and_(both, _INTS(-1 << 16))
            pair = [builder.bitcast(half, _FLOATS) for half in halves]
        else:
            places = (_vector_at(builder, builder.gep(at, [_INT(first)])) for first in (0, LANES))
            pair = [_widened(builder, pointer.dtype, builder.load(x, align=2)) for x in places]
        return cgutils.pack_array(builder, pair)

    return _emits(types.UniTuple(_VECTOR, 2)(pointer), emit)


@intrinsic
def transpose(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Copies a square of SQUARE by SQUARE floats, transposed."""
    register, places = ir.VectorType(ir.FloatType(), SQUARE), ir.VectorType(_INT, SQUARE)
    zipped = [place // 2 + place % 2 * SQUARE for place in range(2 * SQUARE)]

    def emit(builder: Any, first: Any, step: Any, new_first: Any, new_step: Any) -> None:
        def row_at(start: Any, stride: Any, row: int) -> Any:
            at = builder.gep(start, [builder.mul(stride, stride.type(row))])
            return builder.bitcast(at, register.as_pointer())

        rows = [builder.load(row_at(first, step, row), align=4) for row in range(SQUARE)]
        for _round in range(SQUARE.bit_length() - 1):  # each rotates an element's index by a bit
            rows = [
                builder.shuffle_vector(upper, lower, places(half))
                for upper, lower in zip(rows, rows[SQUARE // 2 :], strict=False)
                for half in (zipped[:SQUARE], zipped[SQUARE:])
            ]
        for row, values in enumerate(rows):
            builder.store(values, row_at(new_first, new_step, row), align=4)

    return _emits(types.void(source, types.int64, target, types.int64), emit)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Prefetches into the L2 cache. An invalid address is harmless."""

    def emit(builder: Any, at: Any) -> None:
        byte = builder.bitcast(at, cgutils.voidptr_t)
        call_function(builder, "llvm.prefetch.p0", ir.VoidType(), byte, _INT(0), _INT(2), _INT(1))

    return _emits(types.void(pointer), emit)


@intrinsic
def atomic_increment(_: Any, counter: Any) -> Any:
    """Atomically increments an int64 that threads share, and returns its old value."""

    def emit(builder: Any, at: Any) -> Any:
        return builder.atomic_rmw("add", at, ir.IntType(64)(1), "monotonic")

    return _emits(types.int64(counter), emit)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _emits(_VECTOR(types.float32), broadcast)


@intrinsic
def fma(_: Any, left: Any, right: Any, added: Any) -> Any:
    return _emits(_VECTOR(_VECTOR, _VECTOR, _VECTOR), _fma)


@intrinsic
def where_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`np.where(left < right, then, otherwise)`. A NaN is not less than anything."""

    def emit(builder: Any, low: Any, high: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", low, high), *choices)

    return _emits(_VECTOR(*[_VECTOR] * 4), emit)


@intrinsic
def where_equal(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, first: Any, second: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", first, second), *choices)

    return _emits(_VECTOR(*[_VECTOR] * 4), emit)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _emits(_VECTOR(), lambda _: _FLOATS([float(place) for place in range(LANES)]))


@intrinsic(prefer_literal=True)
def from_llvm(_: Any, name: Any, vector: Any) -> Any:
    """One of LLVM's functions of a float, such as "sqrt", on each lane."""

    def emit(builder: Any, _name: Any, value: Any) -> Any:
        return call_function(builder, f"llvm.{name.literal_value}.v{LANES}f32", _FLOATS, value)

    return _emits(_VECTOR(name, _VECTOR), emit) if isinstance(name, types.Literal) else None


def _folded(combine: Callable[..., Any], builder: Any, vector: Any) -> Any:
    """Combines the vector's halves until one lane is left."""
    while (half := vector.type.count // 2) > 0:
        places = (ir.VectorType(_INT, half)(list(range(at, at + half))) for at in (0, half))
        vector = combine(builder, *(builder.shuffle_vector(vector, vector, x) for x in places))
    return builder.extract_element(vector, _INT(0))


@intrinsic
def add_lanes(_: Any, vector: Any) -> Any:
    """The sum of the lanes, pairwise in float32."""
    return _emits(types.float32(_VECTOR), partial(_folded, ir.IRBuilder.fadd))


@intrinsic
def max_lane(_: Any, vector: Any) -> Any:
    def larger(builder: Any, left: Any, right: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), right, left)

    return _emits(types.float32(_VECTOR), partial(_folded, larger))


@intrinsic
def lanes_less(_: Any, left: Any, right: Any) -> Any:
    """A bit mask of the lanes in which `left < right`."""

    def emit(builder: Any, low: Any, high: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", low, high), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return _emits(types.int64(_VECTOR, _VECTOR), emit)


@intrinsic
def count_bits(_: Any, number: Any) -> Any:
    return _emits(types.int64(types.int64), ir.IRBuilder.ctpop)


@intrinsic
def lane(_: Any, vector: Any, place: Any) -> Any:
    return _emits(types.float32(_VECTOR, types.int64), ir.IRBuilder.extract_element)


@intrinsic
def as_exponent(_: Any, vector: Any) -> Any:
    """The floats whose exponent fields are the lanes' lowest eight bits."""

    def emit(builder: Any, value: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(value, _INTS), _INTS(23)), _FLOATS)

    return _emits(_VECTOR(_VECTOR), emit)


@intrinsic(prefer_literal=True)
def zero_tile(_: Any, rows: Any) -> Any:
    count = rows.literal_value
    tile = types.UniTuple(_VECTOR, count)
    return _emits(tile(rows), lambda *_: ir.ArrayType(_FLOATS, count)(None))


@intrinsic
def add_outer(_: Any, tile: Any, column: Any, stride: Any, vector: Any) -> Any:
    """The tile, with column[r * stride] * vector added to each row r."""

    def emit(builder: Any, rows: Any, first: Any, step: Any, value: Any) -> Any:
        for row in range(tile.count):
            factor = builder.load(builder.gep(first, [builder.mul(step, step.type(row))]))
            total = _fma(
                builder, broadcast(builder, factor), value, builder.extract_value(rows, row)
            )
            rows = builder.insert_value(rows, total, row)
        return rows

    return _emits(tile(tile, column, types.int64, _VECTOR), emit)


@intrinsic
def store_rows(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    """Store each row r of the tile at pointer + r * stride."""

    def emit(builder: Any, first: Any, step: Any, rows: Any) -> None:
        for row in range(tile.count):
            start = builder.gep(first, [builder.mul(step, step.type(row))])
            builder.store(builder.extract_value(rows, row), _vector_at(builder, start), align=4)

    return _emits(types.void(pointer, types.int64, tile), emit)


@intrinsic
def add_to_rows(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    """Add each row r of the tile to the vector at pointer + r * stride."""

    def emit(builder: Any, first: Any, step: Any, rows: Any) -> None:
        for row in range(tile.count):
            start = builder.gep(first, [builder.mul(step, step.type(row))])
            at = _vector_at(builder, start)
            total = builder.fadd(builder.load(at, align=4), builder.extract_value(rows, row))
            builder.store(total, at, align=4)

    return _emits(types.void(pointer, types.int64, tile), emit)


def _define_operator(symbol: Callable[[Any, Any], Any], instruction: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda left, right: left if left == right == _VECTOR else None)
    lower_builtin(symbol, _Vector, _Vector)(_emits(None, instruction)[1])


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
