"""Runs a list of kernels in one OpenMP parallel region, with a barrier after each.

A stage is a C function and a record of its arguments. A record is a named tuple of 64-bit numbers,
in which an array is its address; whoever builds one keeps those arrays alive.
"""

import struct
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from logprobe_workers.engine.kernels.interface import Array
from logprobe_workers.engine.kernels.x86.compiling import (
    barrier,
    call_address,
    inlined,
    parallel,
    thread_count,
    thread_id,
)
from logprobe_workers.engine.kernels.x86.disk_cache import cached_cfunc
from logprobe_workers.engine.kernels.x86.simd import address, atomic_increment, offset, pointer_like

# A PARAMETER is absolute too, but a token's adapter may have it elsewhere.
ABSOLUTE, ARENA, SCRATCH, PARAMETER = range(4)
_ELEMENTS = {torch.float32: types.float32, torch.float16: types.int16, torch.bfloat16: types.uint16}


class Place(NamedTuple):
    """Where a view lies, in bytes. The arena holds each buffer as [tokens, stride]."""

    space: int
    offset: int
    start: int = 0  # of its buffer in the arena, for each token of the step; or a parameter's word
    stride: int = 0  # from one token to the next


class Frame(NamedTuple):
    """What changes from one run to the next."""

    tokens: int
    arena: int
    scratch: int
    scratch_stride: int  # from one thread to the next
    attention: int = 0  # a record for each layer
    states: int = 0  # `Context.states`
    pools: int = 0  # the address of each recurrent stage's states
    adapters: int = 0  # the address of each token's adapter's table, if the step has any
    low_rank: int = 0  # the adapters' values between their factors: [projections, tokens, rank]
    rank: int = 0


def as_words(*records: tuple[Any, ...]) -> Array:
    """The records in memory, one after another."""
    return np.fromiter(_words(records), np.int64)


def _words(fields: tuple[Any, ...]) -> Iterator[int]:
    for field in fields:
        if isinstance(field, tuple):
            yield from _words(field)
        else:
            yield struct.unpack("q", struct.pack("d", field))[0] if type(field) is float else field


def reader(kind: type) -> Any:
    """A function for kernels: (address, index) -> the record at that index of an array of them."""
    record = _numba_type(kind)

    @intrinsic
    def read(_: Any, first: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            start = builder.inttoptr(values[0], context.get_value_type(record).as_pointer())
            return builder.load(builder.gep(start, [values[1]]))

        return record(types.int64, types.int64), emit

    return read


def _numba_type(kind: type) -> Any:
    if kind in (int, float):
        return types.int64 if kind is int else types.float64
    return types.BaseTuple.from_types(list(map(_numba_type, kind.__annotations__.values())), kind)


def stage_kernel(function: Callable[..., None]) -> Callable[..., int]:
    """Compiles a function of (record, frame, counter, like) when its address is first asked for.
    Every thread calls it. `record` and `frame` are addresses; `counter` points to shared zeros,
    one for each thread; `like` is a null pointer to the type that the address was asked for."""

    @cache
    def compiled(dtype: torch.dtype) -> Any:
        pointers = types.CPointer(types.int64), types.CPointer(_ELEMENTS[dtype])
        signature = types.void(types.int64, types.int64, *pointers)
        return cached_cfunc(function, signature, error_model="numpy", _nrt=False)

    return lambda dtype=torch.float32: int(compiled(dtype).address)


read_frame = reader(Frame)


@inlined
def floats(number: int) -> Any:
    return pointer_like(np.float32(0), number)


@inlined
def integers(number: int) -> Any:
    return pointer_like(np.int64(0), number)


@inlined
def own_scratch(frame: Any) -> Any:
    """The address of the calling thread's scratch memory."""
    return frame.scratch + thread_id() * frame.scratch_stride


@inlined
def table_of(frame: Any, token: int) -> Any:
    """The address of the table of the token's adapter, or 0."""
    return integers(frame.adapters)[token] if frame.adapters else 0


@inlined
def locate(frame: Any, scratch: int, place: Any, token: int) -> Any:
    """The address of the token's view."""
    if place.space == PARAMETER:
        table = table_of(frame, token)
        return place.offset + (4 * integers(table)[place.start] if table else 0)
    base = frame.arena if place.space == ARENA else scratch if place.space == SCRATCH else 0
    return base + place.offset + place.start * frame.tokens + token * place.stride


@inlined
def next_job(counters: Any, jobs: int) -> int:
    """Returns a job that no thread has taken, or -1. A thread takes its own share first, in order,
    so it mostly meets the tokens that it had in the stage before, and then helps the others."""
    threads = thread_count()
    for turn in range(threads):
        owner = (thread_id() + turn) % threads
        first, end = jobs * owner // threads, jobs * (owner + 1) // threads
        if first + counters[owner] < end:  # spares the atomic operation; a stale value is harmless
            job = first + atomic_increment(offset(counters, owner))
            if job < end:
                return int(job)
    return -1


def run_stages(threads: int, stages: Array, frame: Frame) -> None:
    """`stages` are [stages, 2]: a kernel's address, and its record's."""
    _run_stages(threads, stages, np.array(frame), np.zeros((len(stages), threads), np.int64))


@parallel
def _run_stages(stages: Any, frame: Any, counters: Any) -> None:
    for number in range(len(stages)):
        if number:
            barrier()
        arguments = stages[number, 1], address(frame), address(counters[number]), 0
        call_address(stages[number, 0], arguments)
