"""A file that every pass reads as the first one did, or not at all.

A run reads its input several times, and pairs rows with results by position. So the first reading
keeps a checksum of each block, and a later one hands on no byte of a block that differs.
"""

import hashlib
import io
import os
from pathlib import Path
from typing import IO, Any

from logprobe.errors import LogprobeError

_BLOCK = 1 << 16


class FirstReading:
    def __init__(self, name: str, file: IO[bytes], path: Path | None = None) -> None:
        """`path` is where the user may save the file again; a private copy has none."""
        self._name, self._file, self._path = name, file, path
        self._stamp = _stamp(os.fstat(file.fileno()))
        self._checksums: list[bytes] = []
        self.size = 0
        whole = hashlib.sha256()
        file.seek(0)
        while block := file.read(_BLOCK):
            whole.update(block)
            self._checksums.append(hashlib.sha256(block).digest())
            self.size += len(block)
        self.digest = whole.hexdigest()

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self))

    def block(self, index: int) -> bytes:
        self._file.seek(index * _BLOCK)
        block = self._file.read(_BLOCK)
        if hashlib.sha256(block).digest() != self._checksums[index]:
            raise self._changed()
        return block

    def check_unchanged(self) -> None:
        """Raises if the path has other content by now, as when an editor has renamed a new file
        over it. That takes one `stat`, unless the file was touched."""
        if self._path is None:
            return
        try:
            if (stamp := _stamp(self._path.stat())) == self._stamp:
                return
            with self._path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:
            return  # moved or deleted, while the open file is still the one that was read
        if digest != self.digest:
            raise self._changed()
        self._stamp = stamp

    def _changed(self) -> LogprobeError:
        return LogprobeError(
            f"{self._name} changed during the run. Put it back to resume, or start again with "
            "--overwrite."
        )


class _Reader(io.RawIOBase):
    def __init__(self, reading: FirstReading) -> None:
        self._reading, self._place = reading, 0
        self._index, self._block = -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._place, os.SEEK_END: self._reading.size}
        if origins[whence] + offset < 0:
            raise OSError("A place before the start of the file was asked for.")
        self._place = origins[whence] + offset
        return self._place

    def readinto(self, buffer: Any) -> int:
        if self._place >= self._reading.size:
            return 0
        index, start = divmod(self._place, _BLOCK)
        if index != self._index:
            self._index, self._block = index, self._reading.block(index)
        data = self._block[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
