"""What the machine has to give: threads, and memory for slots."""

import ctypes
import os
import platform
from pathlib import Path

import psutil
import torch

from workers.engine import score_cache
from workers.errors import StartupError
from workers.options import ModelOptions

_MEMORY_FRACTION = {"cpu": 0.25, "cuda": 0.85}
_MOST_SLOTS = 2_000_000
_HOST_BYTES_PER_SLOT = 220 + score_cache.BYTES_PER_SLOT  # a tree node is mostly Python objects
_CGROUP = Path("/sys/fs/cgroup")


def configure_cpu(threads: int | None) -> None:
    # Ray limits its workers to one thread unless they reserve cores.
    torch.set_num_threads(threads or _available_cores())
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns each large tensor to the kernel, and the next step pays to
        # fault the pages in again.
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 128 << 20)
        mallopt(arena_max, 1)


def _available_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    match _cgroup_numbers("cpu.max"):
        case [quota, period]:
            return max(1, min(cores, quota // period))
    return cores


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no such controller, or "max"
        return []


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    if limit := _cgroup_numbers("memory.max"):
        free = min(free, limit[0] - psutil.Process().memory_info().rss)
    return free


def slot_count(
    options: ModelOptions, device: torch.device, bytes_per_slot: int, window: int
) -> int:
    """How many slots to allocate. One whole window must fit, or a legal request could not run."""
    free = free_memory(device)
    slot_bytes = bytes_per_slot + (_HOST_BYTES_PER_SLOT if device.type == "cpu" else 0)
    if options.cache_slots is not None and options.cache_slots < window:
        raise StartupError(
            f"cache_slots ({options.cache_slots}) must be at least the context window ({window}); "
            "raise it or lower max_model_len."
        )
    fraction = options.memory_fraction or _MEMORY_FRACTION[device.type]
    slots = options.cache_slots or max(window, min(int(fraction * free) // slot_bytes, _MOST_SLOTS))
    if slots * slot_bytes > free:
        raise StartupError(
            f"Too little memory: a cache of {slots} tokens needs {slots * slot_bytes / 2**30:.1f} "
            f"GiB and {free / 2**30:.1f} GiB are free; lower "
            f"{'cache_slots' if options.cache_slots else 'max_model_len'}."
        )
    return slots
