"""Hands the C allocator's free memory back to the system."""

import ctypes
import platform


def release_free_memory() -> None:
    """Call `malloc_trim`. By itself glibc shrinks its heap only from the top, so one small live
    block keeps all that was freed beneath it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
