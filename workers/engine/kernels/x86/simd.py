"""A vector type for numba, so that a kernel decides what stays in registers.

A vector is two registers wide. A tile is a tuple of vectors. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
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

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)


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


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_FLOATS(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _vector_at(builder: Any, pointer: Any, element: Any) -> Any:
    return builder.bitcast(pointer, ir.VectorType(element, LANES).as_pointer())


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
def load(_: Any, pointer: Any) -> Any:
    """Loads a vector as float32. numba has no 16-bit floats, so int16 stands for float16 and
    uint16 for bfloat16, stored with lane i beside lane i + LANES / 2 to widen quickly."""

    def emit(builder: Any, at: Any) -> Any:
        if pointer.dtype == types.float32:
            return builder.load(_vector_at(builder, at, ir.FloatType()), align=4)
        if pointer.dtype == types.int16:
            halves = builder.load(_vector_at(builder, at, ir.HalfType()), align=2)
            return builder.fpext(halves, _FLOATS)
        kind = ir.VectorType(_INT, LANES // 2)
        pairs = builder.load(builder.bitcast(at, kind.as_pointer()), align=2)
        lower, upper = builder.shl(pairs, kind(16)), builder.and_(pairs, kind(-1 << 16))
        bits = builder.shuffle_vector(lower, upper, _INTS(list(range(LANES))))
        return builder.bitcast(bits, _FLOATS)

    return _emits(_VECTOR(pointer), emit)


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def emit(builder: Any, at: Any, value: Any) -> None:
        builder.store(value, _vector_at(builder, at, ir.FloatType()), align=4)

    return _emits(types.void(pointer, _VECTOR), emit)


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
def high_product(_: Any, left: Any, right: Any) -> Any:
    """The upper 64 bits of the product of two uint64."""

    def emit(builder: Any, *factors: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(factor, wide) for factor in factors))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return _emits(types.uint64(types.uint64, types.uint64), emit)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _emits(_VECTOR(types.float32), _splat)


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
            total = _fma(builder, _splat(builder, factor), value, builder.extract_value(rows, row))
            rows = builder.insert_value(rows, total, row)
        return rows

    return _emits(tile(tile, column, types.int64, _VECTOR), emit)


@intrinsic
def add_to_rows(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    """Add each row r of the tile to the vector at pointer + r * stride."""

    def emit(builder: Any, first: Any, step: Any, rows: Any) -> None:
        for row in range(tile.count):
            start = builder.gep(first, [builder.mul(step, step.type(row))])
            at = _vector_at(builder, start, ir.FloatType())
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
