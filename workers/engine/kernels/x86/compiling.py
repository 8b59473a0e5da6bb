"""The decorators that compile kernels, and that run them on torch's OpenMP threads.

numba's own `prange` is not used: it is slow to compile, and needs a second OpenMP library.
Compiled code allocates nothing, so it also does without numba's reference counting.
"""

import ctypes
import pkgutil
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from logprobe_workers.engine.kernels.x86.disk_cache import cached_njit
from logprobe_workers.engine.kernels.x86.simd import call_function

Kernel = Callable[..., Any]

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

# The kernels call torch's own OpenMP library: two thread pools would spin against each other.
for _name in ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"):
    _function = ctypes.CDLL(torch._C.__file__)[_name]
    binding.add_symbol(_name, ctypes.cast(_function, ctypes.c_void_p).value)
barrier = types.ExternalFunction("GOMP_barrier", types.void())
thread_id = types.ExternalFunction("omp_get_thread_num", types.int32())
thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())


def inlined(function: Kernel) -> Kernel:
    """Compiles a helper that is inlined into the kernels that call it."""
    compiled: Kernel = numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return compiled


def serial(function: Kernel) -> Kernel:
    """Compiles a helper that stays a function of its own."""
    compiled: Kernel = numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)
    return compiled


def parallel(function: Kernel) -> Kernel:
    """Compiles a kernel for Python to call, with a number of threads before its own arguments.
    Each thread runs the whole function, as in an OpenMP parallel region."""
    # The launcher finds the body by name: numba's disk cache never hits on a closure over it.
    body = f"{function.__module__}:{function.__name__}.body"

    def launch(threads: int, *arguments: Any) -> None:
        if _run_on_threads(body, threads, arguments):
            raise RuntimeError("A native kernel failed.")

    launch.__module__, launch.__qualname__ = function.__module__, function.__name__
    kernel: Kernel = cached_njit(launch, nogil=True, **_OPTIONS)
    vars(kernel)["body"] = serial(function)
    return kernel


@inlined
def thread_rows(count: int) -> range:
    """The rows, of `count`, that fall to the calling thread."""
    thread, threads = thread_id(), thread_count()
    return range(count * thread // threads, count * (thread + 1) // threads)


@intrinsic
def call_address(_: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at that address with a tuple of int64 and pointers, which x86-64 passes
    alike."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        given = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return types.void(types.int64, arguments), emit


@intrinsic(prefer_literal=True)
def _run_on_threads(_: Any, name: Any, threads: Any, arguments: Any) -> Any:
    """Calls the function of that name on each thread, and returns whether any of them raised."""
    body = pkgutil.resolve_name(name.literal_value).get_compile_result(types.void(*arguments))

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        # OpenMP calls a C function with one pointer, here to (has failed, arguments).
        fields = cgutils.make_anonymous_struct(builder, [cgutils.false_bit, values[2]])
        shared = cgutils.alloca_once_value(builder, fields)
        start = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), "start")
        start.linkage, thread = "internal", ir.IRBuilder(start.append_basic_block())
        given = cgutils.unpack_tuple(thread, thread.extract_value(thread.load(start.args[0]), 1))
        status, _ = context.call_internal_no_propagate(thread, body.fndesc, body.signature, given)
        with thread.if_then(status.is_error):
            thread.store(cgutils.true_bit, cgutils.gep(thread, start.args[0], 0, 0))
        thread.ret_void()
        context.add_linking_libs([body.library])
        no_flags = cgutils.int32_t(0)
        call_function(builder, "GOMP_parallel", ir.VoidType(), start, shared, values[1], no_flags)
        return builder.load(cgutils.gep(builder, shared, 0, 0))

    return types.boolean(name, types.int32, arguments), emit
