"""Sets up this process's threads and allocator for the engine."""

import ctypes
import os
import platform
import sys

import torch

from logprobe_workers.machine import available_cores


def configure_cpu(threads: int | None) -> None:
    # Ray limits its workers to one thread unless they reserve cores.
    torch.set_num_threads(threads or available_cores())
    # Huge pages for large tensors: decoding walks all weights for every token. torch reads this
    # at its first allocation.
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns each large tensor to the kernel, and the next step pays to
        # fault the pages in again.
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 128 << 20)
        mallopt(arena_max, 1)
