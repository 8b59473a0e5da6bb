"""Faster imports of large packages: Ray, torch and transformers."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Hides what the block imports from the garbage collector, which would otherwise spend a
    quarter of the time walking those objects again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_transformers_without_torch() -> None:
    """Imports transformers as if torch, which takes seconds and some 300 MB, were missing. It
    looks for torch only once, so this suits only a process that will never load a model."""
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's mark for "not installed"
    try:
        import transformers  # noqa: F401
    finally:
        del sys.modules["torch"]
