"""AMX's instructions for numba, and a plain emulation of them, which tests use on any CPU.

There are eight tile registers, each of 16 rows of 64 bytes. Every instruction takes `registers`
first: None for the CPU's own, or else the address of 8 KiB that stand in for them. A register's
number must be a literal.
"""

import ctypes
import os
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from logprobe_workers.engine.kernels.x86.compiling import inlined, serial
from logprobe_workers.engine.kernels.x86.simd import call_function, offset, pointer_like
from logprobe_workers.engine.kernels.x86.stages import floats

ROWS, ROW_BYTES = 16, 64
TILE_BYTES = ROWS * ROW_BYTES
_ROW_FLOATS = ROW_BYTES // 4
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
# Palette 1, and then each register's bytes in a row (16 bits each) and its rows.
_CONFIGURATION = bytes([1, *[0] * 15, *[ROW_BYTES, 0] * 8, *[0] * 16, *[ROWS] * 8, *[0] * 8])


def request_tiles() -> None:
    """Asks Linux for the tile registers, without which their first use would kill the process."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments):
        raise OSError(f"Linux refuses the tile registers: {os.strerror(ctypes.get_errno())}")


def _instruction(name: str, emulation: Any, tiles: int, *given: Any) -> Any:
    """The signature and code of an instruction on so many `tiles`, and then maybe an address and a
    stride in bytes. `given` are the types of `registers` and of those operands."""
    registers, *numbers = given[: 1 + tiles]
    if not all(isinstance(number, types.Literal) for number in numbers):
        return None
    plain = types.void(*[types.int64] * len(given))

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        if registers != types.none:
            compiled = emulation.get_compile_result(plain)
            context.add_linking_libs([compiled.library])
            context.call_internal(builder, compiled.fndesc, plain, values)
            return
        operands = [ir.IntType(8)(number.literal_value) for number in numbers]
        if memory := values[1 + tiles :]:
            operands += [builder.inttoptr(memory[0], cgutils.voidptr_t), memory[1]]
        call_function(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)

    return types.void(registers, *numbers, *plain.args[1 + tiles :]), emit


@intrinsic(prefer_literal=True)
def zero(_: Any, registers: Any, tile: Any) -> Any:
    return _instruction("tilezero", _zero, 1, registers, tile)


@intrinsic(prefer_literal=True)
def load(_: Any, registers: Any, tile: Any, address: Any, stride: Any) -> Any:
    return _instruction("tileloadd64", _load, 1, registers, tile, address, stride)


@intrinsic(prefer_literal=True)
def store(_: Any, registers: Any, tile: Any, address: Any, stride: Any) -> Any:
    return _instruction("tilestored64", _store, 1, registers, tile, address, stride)


@intrinsic(prefer_literal=True)
def add_product(_: Any, registers: Any, sums: Any, left: Any, right: Any) -> Any:
    """float32 sums [16, 16] += bfloat16 left [16, 32] @ right, which is [32 / 2, 16, 2]."""
    return _instruction("tdpbf16ps", _add_product, 3, registers, sums, left, right)


@intrinsic
def configure(_: Any) -> Any:
    """Gives the calling thread's registers their shape."""

    def emit(context: Any, builder: Any, *_: Any) -> None:
        table = cgutils.make_bytearray(_CONFIGURATION)
        constant = context.insert_unique_const(builder.module, "tile_configuration", table)
        pointer = builder.bitcast(constant, cgutils.voidptr_t)
        call_function(builder, "llvm.x86.ldtilecfg", ir.VoidType(), pointer)

    return types.void(), emit


@intrinsic
def release(_: Any) -> Any:
    """Spares the system from saving the registers at each switch of threads."""

    def emit(_context: Any, builder: Any, *_: Any) -> None:
        call_function(builder, "llvm.x86.tilerelease", ir.VoidType())

    return types.void(), emit


@serial
def _zero(registers: int, tile: int) -> None:
    for at in range(ROWS * _ROW_FLOATS):
        floats(registers + tile * TILE_BYTES)[at] = 0


@serial
def _load(registers: int, tile: int, address: int, stride: int) -> None:
    _copy(address, stride, registers + tile * TILE_BYTES, ROW_BYTES)


@serial
def _store(registers: int, tile: int, address: int, stride: int) -> None:
    _copy(registers + tile * TILE_BYTES, ROW_BYTES, address, stride)


@inlined
def _copy(source: int, source_stride: int, target: int, target_stride: int) -> None:
    for row in range(ROWS):
        for at in range(_ROW_FLOATS):
            floats(target + row * target_stride)[at] = floats(source + row * source_stride)[at]


@serial
def _add_product(registers: int, sums: int, left: int, right: int) -> None:
    """As Intel's manual has it: the even and the odd terms are summed apart, then added."""
    rows = pointer_like(np.uint32(0), registers + left * TILE_BYTES)
    columns = pointer_like(np.uint32(0), registers + right * TILE_BYTES)
    for row in range(ROWS):
        target = offset(floats(registers + sums * TILE_BYTES), row * _ROW_FLOATS)
        for column in range(_ROW_FLOATS):
            even = odd = np.float32(0)
            for pair in range(_ROW_FLOATS):
                x, y = rows[row * _ROW_FLOATS + pair], columns[pair * _ROW_FLOATS + column]
                even += _upper_half(x << 16) * _upper_half(y << 16)
                odd += _upper_half(x) * _upper_half(y)
            target[column] += even + odd


@inlined
def _upper_half(bits: Any) -> Any:
    return np.uint32(bits & 0xFFFF0000).view(np.float32)
