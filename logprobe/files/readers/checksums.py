"""Makes sure that every pass over a file reads the same bytes.

A run reads its input several times, and pairs rows with results by position. So the first pass
stores a checksum of each block, and a later pass raises before it returns a block that differs.
"""

import hashlib
import io
import os
from pathlib import Path
from typing import IO, Any

from logprobe.errors import LogprobeError

_BLOCK = 1 << 16


class ChecksummedFile:
    def __init__(self, name: str, file: IO[bytes], path: Path | None = None) -> None:
        """Reads the whole file. `path` is None for a private copy, which nobody can change."""
        self._name, self._file, self._path = name, file, path
        self._stat_key = _stat_key(os.fstat(file.fileno()))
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
            if (stat_key := _stat_key(self._path.stat())) == self._stat_key:
                return
            with self._path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:
            return  # moved or deleted, while the open file is still the one that was read
        if digest != self.digest:
            raise self._changed()
        self._stat_key = stat_key

    def _changed(self) -> LogprobeError:
        return LogprobeError(
            f"{self._name} changed during the run. Put it back to resume, or start again with "
            "--overwrite."
        )


class _Reader(io.RawIOBase):
    def __init__(self, file: ChecksummedFile) -> None:
        self._file, self._position = file, 0
        self._index, self._block = -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        if origins[whence] + offset < 0:
            raise OSError("Cannot seek before the start of the file.")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        index, start = divmod(self._position, _BLOCK)
        if index != self._index:
            self._index, self._block = index, self._file.block(index)
        data = self._block[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _stat_key(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
