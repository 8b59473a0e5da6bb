"""Elementwise operations and reductions, a token at a time, so that its values stay in the cache.

Every lane does the same arithmetic, also in a row's last vector.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, get_args

import numpy as np

from logprobe_workers.engine.kernels.program import (
    Binary,
    Elementwise,
    Reduction,
    Unary,
    View,
    merged_axes,
)
from logprobe_workers.engine.kernels.x86 import functions
from logprobe_workers.engine.kernels.x86.compiling import inlined, thread_rows
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    add_lanes,
    from_llvm,
    lane_numbers,
    load,
    load_masked,
    max_lane,
    offset,
    splat,
    store,
    store_masked,
    where_equal,
    where_less,
)
from logprobe_workers.engine.kernels.x86.stages import (
    ABSOLUTE,
    SCRATCH,
    Place,
    floats,
    locate,
    own_scratch,
    read_frame,
    reader,
    stage_kernel,
)

_OPERATIONS = (*get_args(Unary), *get_args(Binary), "where", "sum", "max", "strided copy")
_COPY, _EXP, _LOG, _SQRT, _SIGMOID, _TANH, _ERF, _SOFTPLUS, _SIN, _COS = range(10)
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _MAXIMUM, _MINIMUM, _LESS, _EQUAL = range(10, 18)
_WHERE, _SUM, _MAX, _STRIDED_COPY = range(18, 22)


class Operand(NamedTuple):
    place: Place
    row_stride: int  # in floats, as is the next
    stride: int  # 1, or in an input 0, unless the operation is a strided copy


class Instruction(NamedTuple):
    """One operation on [rows, length] values."""

    operation: int
    rows: int
    length: int
    output: Operand
    first: Operand
    second: Operand
    third: Operand


class RowsRecord(NamedTuple):
    instructions: int
    size: int


_read_instruction, _read_record = reader(Instruction), reader(RowsRecord)
_UNUSED = Operand(Place(ABSOLUTE, 0), 0, 0)


def instructions_for(
    node: Elementwise | Reduction, place_of: Callable[[View], Place], spare: int
) -> Iterator[Instruction]:
    """A strided operand goes through a copy in the scratch memory, from the byte `spare` on."""
    if isinstance(node, Reduction):
        [source], last = node.inputs, node.inputs[0].shape[-1]
        outer = replace(source, shape=source.shape[:-1], strides=source.strides[:-1])
        for views in _by_outer_axes(merged_axes(node.output, outer), kept=1):
            output, rows = (Operand(place_of(view), view.strides[0], 1) for view in views)
            yield _instruction(node.operation, (views[0].size, last), output, rows)
        return
    for views in _by_outer_axes(merged_axes(node.output, *node.inputs), kept=2):
        shape = (1, *views[0].shape)[-2:]
        operands = [Operand(place_of(view), *(0, *view.strides)[-2:]) for view in views]
        dense = list(operands)
        for number, operand in enumerate(operands):
            if operand.stride not in ((0, 1) if number else (1,)):
                place = Place(SCRATCH, spare + 4 * number * views[0].size)
                dense[number] = Operand(place, shape[1], 1)
        if node.operation == "copy" and dense != operands:
            yield _instruction("strided copy", shape, *operands)
            continue
        for copy, operand in zip(dense[1:], operands[1:], strict=True):
            if copy != operand:
                yield _instruction("strided copy", shape, copy, operand)
        yield _instruction(node.operation, shape, *dense)
        if dense[0] != operands[0]:
            yield _instruction("strided copy", shape, operands[0], dense[0])


def _instruction(operation: str, shape: tuple[int, ...], *operands: Operand) -> Instruction:
    output, first, second, third = (*operands, _UNUSED, _UNUSED)[:4]
    return Instruction(
        _OPERATIONS.index(operation), shape[0], shape[1], output, first, second, third
    )


def _by_outer_axes(views: list[View], kept: int) -> Iterator[list[View]]:
    """The views' last `kept` axes, for each index of those before them."""
    for index in product(*map(range, views[0].shape[:-kept])):
        starts = [view.offset + int(np.dot(index, view.strides[:-kept])) for view in views]
        yield [
            View(view.buffer, start, view.shape[-kept:], view.strides[-kept:])
            for view, start in zip(views, starts, strict=True)
        ]


@stage_kernel
def rows(record: int, frame_at: int, _counter: Any, _like: Any) -> None:
    stage, frame = _read_record(record, 0), read_frame(frame_at, 0)
    scratch = own_scratch(frame)
    for token in thread_rows(frame.tokens):
        for number in range(stage.size):
            step = _read_instruction(stage.instructions, number)
            operands = (
                _at(frame, scratch, step.output, token),
                _at(frame, scratch, step.first, token),
                _at(frame, scratch, step.second, token),
                _at(frame, scratch, step.third, token),
            )
            _execute(step.operation, (step.rows, step.length, operands))


@inlined
def _at(frame: Any, scratch: int, operand: Any, token: int) -> Any:
    return floats(locate(frame, scratch, operand.place, token)), operand.row_stride, operand.stride


@inlined
def _execute(operation: int, work: Any) -> None:
    if operation == _MULTIPLY:
        _map(_multiply, 2, work)
    elif operation == _ADD:
        _map(_add, 2, work)
    elif operation == _COPY:
        _map(_copy, 1, work)
    elif operation == _DIVIDE:
        _map(_divide, 2, work)
    elif operation == _SIGMOID:
        _map(_sigmoid, 1, work)
    elif operation in (_SUM, _MAX):
        _reduce(operation == _SUM, work)
    elif operation == _STRIDED_COPY:
        _copy_strided(work)
    else:
        _map_rarer(operation, work)


@inlined
def _map(function: Any, arity: int, work: Any) -> None:
    count, length, operands = work
    for row in range(count):
        output = offset(operands[0][0], row * operands[0][1])
        first, second = _row(operands[1], row), _row(operands[arity], row)
        whole, rest = length - length % LANES, length % LANES
        for at in range(0, whole, LANES):
            store(offset(output, at), function(_read(first, at), _read(second, at)))
        if rest:
            result = function(_read_last(first, whole, rest), _read_last(second, whole, rest))
            store_masked(offset(output, whole), result, rest)


@inlined
def _map_rarer(operation: int, work: Any) -> None:
    """Chooses the operation for each vector, which makes for less code."""
    count, length, operands = work
    arity = 1 if operation < _ADD else 3 if operation == _WHERE else 2
    for row in range(count):
        output, first = offset(operands[0][0], row * operands[0][1]), _row(operands[1], row)
        second = _row(operands[2], row) if arity > 1 else first
        third = _row(operands[3], row) if arity > 2 else first
        for at in range(0, length, LANES):
            rest = length - at
            x, y = _read_last(first, at, rest), _read_last(second, at, rest)
            result = _rarer(operation, x, y, _read_last(third, at, rest))
            functions.store_some(offset(output, at), result, rest)


@inlined
def _rarer(operation: int, x: Any, y: Any, z: Any) -> Any:
    if operation == _SUBTRACT:
        return x - y
    if operation == _MAXIMUM:
        return where_less(x, y, y, x)
    if operation == _MINIMUM:
        return where_less(y, x, y, x)
    if operation == _LESS:
        return where_less(x, y, splat(1), splat(0))
    if operation == _EQUAL:
        return where_equal(x, y, splat(1), splat(0))
    if operation == _WHERE:
        return where_equal(x, splat(0), z, y)
    if operation == _SQRT:
        return from_llvm("sqrt", x)
    if operation == _EXP:
        decay = functions.exp(where_less(x, splat(0), x, splat(0) - x))
        return where_less(splat(0), x, splat(1) / decay, decay)
    if operation == _TANH:
        return functions.tanh(x)
    if operation == _ERF:
        return functions.erf(x)
    if operation == _SOFTPLUS:
        return functions.softplus(x)
    # These call the C library for each lane. Models need them for a few values a token.
    if operation == _LOG:
        return from_llvm("log", x)
    return from_llvm("sin", x) if operation == _SIN else from_llvm("cos", x)


@inlined
def _row(operand: Any, row: int) -> Any:
    """A row's address, whether it is broadcast, and its first value in every lane."""
    start = offset(operand[0], row * operand[1])
    return start, operand[2] == 0, splat(start[0])


@inlined
def _read(row: Any, at: int) -> Any:
    return row[2] if row[1] else load(offset(row[0], at))


@inlined
def _read_last(row: Any, at: int, count: int) -> Any:
    return row[2] if row[1] else load_masked(offset(row[0], at), count)


@inlined
def _multiply(x: Any, y: Any) -> Any:
    return x * y


@inlined
def _add(x: Any, y: Any) -> Any:
    return x + y


@inlined
def _divide(x: Any, y: Any) -> Any:
    return x / y


@inlined
def _copy(x: Any, _: Any) -> Any:
    return x


@inlined
def _sigmoid(x: Any, _: Any) -> Any:
    return functions.sigmoid(x)


@inlined
def _reduce(is_sum: bool, work: Any) -> None:
    count, length, (output, source, _, _) = work
    neutral = splat(0) if is_sum else splat(-np.inf)
    for row in range(count):
        start, total = offset(source[0], row * source[1]), neutral
        for at in range(0, length, LANES):
            values = load_masked(offset(start, at), length - at)
            if is_sum:
                total = total + values
            else:
                values = where_less(lane_numbers(), splat(length - at), values, neutral)
                total = functions.maximum(total, values)
        output[0][row * output[1]] = add_lanes(total) if is_sum else max_lane(total)


@inlined
def _copy_strided(work: Any) -> None:
    count, length, (output, source, _, _) = work
    for row in range(count):
        for at in range(length):
            output[0][row * output[1] + at * output[2]] = source[0][
                row * source[1] + at * source[2]
            ]
