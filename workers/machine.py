"""This machine's cores, memory and processes. A container often sees more cores than it may use."""

import ctypes
import os
import platform
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    match cgroup_numbers("cpu.max"):
        case [quota, period]:
            return max(1, min(cores, quota // period))
    return cores


def total_memory() -> int:
    total: int = psutil.virtual_memory().total
    return min([total, *cgroup_numbers("memory.max")])


def requested_threads() -> int | None:
    """The number of threads that `OMP_NUM_THREADS` asks for, if it holds one.

    Ask only in the process that the user started: in its workers Ray sets the variable itself.
    """
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(outermost) or None) if outermost.isdecimal() else None


def cache_folder() -> Path:
    """Where compiled code and digests are kept between starts. It may be missing or read-only."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "logprobe")


def cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no such controller, or "max"
        return []


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def release_free_memory() -> None:
    """Hands the C allocator's free memory back to the system. By itself glibc shrinks its heap only
    from the top, so one small live block keeps all that was freed beneath it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
