"""Turns the exceptions of start-up into reasons of one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from logprobe_workers.engine.core import is_out_of_memory
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.messages.errors import StartupError


def one_line(error: BaseException) -> str:
    if isinstance(error, UnsupportedModelError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}"


@contextmanager
def as_unsupported() -> Iterator[None]:
    """Raises a runner's failure as `UnsupportedModelError`, so that the next runner is tried."""
    try:
        yield
    except Exception as error:
        # Lack of memory is no reason for another runner, least of all on one rank alone.
        if isinstance(error, UnsupportedModelError) or is_out_of_memory(error):
            raise
        raise UnsupportedModelError(f"it fails at start-up with {one_line(error)}") from error


@contextmanager
def as_startup_error(model: str) -> Iterator[None]:
    """Raises an unsupported model, or lack of memory, as the message that ends the start."""
    try:
        yield
    except UnsupportedModelError as error:
        raise StartupError(f"Cannot serve {model!r} exactly: {error}.") from error
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(f"Too little memory to run {model!r}: {one_line(error)}.") from error
