"""How kernels are compiled and spread over threads."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

from logprobe_workers.engine.kernels.x86.disk_cache import cached_njit

Kernel = Callable[..., Any]

# Only `prange` loops are spread; by default numba also spreads every array expression.
_NOT_SPREAD = "comprehension reduction inplace_binop setitem numpy stencil fusion"
_ONLY_PRANGE = dict.fromkeys(_NOT_SPREAD.split(), False)
_caller = threading.local()


def _share_threads_with_torch() -> None:
    # This layer links to the system's libgomp, but its calls bind to torch's copy, whose symbols
    # are global. Two pools of threads would spin against each other between operations.
    numba.config.THREADING_LAYER = "omp"
    threads = torch.get_num_threads()
    numba.get_num_threads()  # starts the layer, which sets OpenMP to all cores
    torch.set_num_threads(threads)


_share_threads_with_torch()


def inlined(function: Kernel) -> Kernel:
    """A part of a kernel."""
    compiled: Kernel = numba.njit(function, forceinline=True, error_model="numpy")
    return compiled


def serial(function: Kernel) -> Kernel:
    """One thread's part of a kernel."""
    compiled: Kernel = numba.njit(function, error_model="numpy")
    return compiled


def spread(function: Kernel) -> Kernel:
    """A stage of a kernel that runs on all threads."""
    compiled: Kernel = numba.njit(function, parallel=dict(_ONLY_PRANGE), error_model="numpy")
    return compiled


def parallel(function: Kernel) -> Kernel:
    """A kernel to call from Python. It runs on as many threads as torch does."""
    compiled = cached_njit(function, parallel=dict(_ONLY_PRANGE), nogil=True)

    def call(*arguments: Any) -> None:
        threads = torch.get_num_threads()
        if getattr(_caller, "threads", None) != threads:  # numba keeps a count for each caller
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            _caller.threads = threads
        compiled(*arguments)

    return call
