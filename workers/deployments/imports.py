"""Importing torch and transformers in a replica."""

import gc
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
