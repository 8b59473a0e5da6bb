"""Keeps compiled kernels between starts.

numba would key a kernel on its own file alone, though the helpers of other files are compiled into
it. And if two processes compile at once, it may store one's code under the other's signature.
"""

import contextlib
import fcntl
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba

from logprobe_workers.engine.kernels.x86.simd import FEATURES
from logprobe_workers.machine import cache_folder


def _writable_folder() -> Path | None:
    package = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted(package.glob("*.py")))
    digest = hashlib.sha256(sources + repr(sorted(FEATURES)).encode()).hexdigest()
    # Not in the package, where pip would leave it behind, to shadow the next installation.
    folder = cache_folder() / f"kernels-{digest[:16]}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "writable").touch()
        return folder
    return None


_FOLDER = _writable_folder()


def cached_njit(function: Callable[..., Any], **options: Any) -> Any:
    if _FOLDER is None:
        return numba.njit(function, **options)
    numba.config.CACHE_DIR = str(_FOLDER)
    kernel = numba.njit(function, cache=True, **options)
    compile_or_load, folder = kernel.compile, _FOLDER

    def one_process_at_a_time(signature: Any) -> Any:
        with _locked(folder, function):
            return compile_or_load(signature)

    kernel.compile = one_process_at_a_time
    return kernel


def cached_cfunc(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    if _FOLDER is None:
        return numba.cfunc(signature, **options)(function)
    numba.config.CACHE_DIR = str(_FOLDER)
    with _locked(_FOLDER, function):
        return numba.cfunc(signature, cache=True, **options)(function)


@contextlib.contextmanager
def _locked(folder: Path, function: Callable[..., Any]) -> Iterator[None]:
    with (folder / f"{function.__qualname__}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
