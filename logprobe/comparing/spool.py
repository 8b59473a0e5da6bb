"""A list that is kept in a temporary file, so that memory does not grow with it."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Spool(Generic[Value]):
    """Append all values first. They can then be iterated more than once, one pass at a time."""

    def __init__(self, cleanup: ExitStack) -> None:
        # It has no name, so nobody else can write to it, and no crash leaves it behind.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._count = 0
        cleanup.callback(self._close)

    def append(self, value: Value) -> None:
        try:
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            folder = f"{tempfile.gettempdir()} ({error.strerror}); TMPDIR names another folder"
            raise OSError(f"Cannot write a temporary file in {folder}.") from error
        self._count += 1

    def __iter__(self) -> Iterator[Value]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)

    def _close(self) -> None:
        with suppress(OSError):  # on a full disk it would try the failed write again
            self._file.close()
