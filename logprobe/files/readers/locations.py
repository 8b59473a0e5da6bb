"""Where a file lies: on this machine, or under a URL that one of pyarrow's file systems reads."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

from logprobe.errors import LogprobeError

_URL = re.compile(r"(file|s3|gs|gcs|hdfs|viewfs|abfss?|hf|fsspec\+\w+)://")
_PASSWORD = re.compile(r"(?<=://)[^/@]*:[^@]*@")

_ESCAPED = str.maketrans({" ": "%20", "[": "%5B", "]": "%5D"})  # which pyarrow refuses as typed


def _is_arrows(url: str) -> bool:
    return not url.startswith(("fsspec+", "hf:"))


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


@dataclass(frozen=True)
class Location:
    name: str  # as messages give it, without a URL's secrets
    path: str  # absolute, so that it means the same in a worker
    remote: Any = field(default=None, compare=False)  # pyarrow's file system; None is this machine

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> "Location":
        if not is_url(name := os.fspath(given)):
            return cls(name, os.path.abspath(name))
        import pyarrow as pa  # which is slow to load
        from pyarrow import fs

        shown = _PASSWORD.sub("", name).partition("?")[0]
        try:
            system, path = fs.FileSystem.from_uri(
                name.translate(_ESCAPED) if _is_arrows(name) else name
            )
        except (pa.ArrowException, ImportError, ValueError, OSError) as error:
            problem = _PASSWORD.sub("", str(error).replace(name, shown))
            raise LogprobeError(f"{shown} cannot be opened: {problem}") from None
        return cls(shown, path.rstrip("/"), None if system.type_name == "local" else system)

    @property
    def system(self) -> Any:
        from pyarrow import fs

        return fs.LocalFileSystem() if self.remote is None else self.remote

    @property
    def base_name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        name = self.name.rstrip("/").rpartition("/")[0]
        return replace(self, name=name, path=self.path.rpartition("/")[0] or "/")

    def __truediv__(self, relative: str) -> "Location":
        name = f"{self.name.removesuffix('/')}/{relative}" if self.name else relative
        return replace(self, name=name, path=f"{self.path.rstrip('/')}/{relative}")

    def exists(self) -> bool:
        """Whether anything is there, such as a pipe."""
        return (
            os.path.exists(self.path) if self.remote is None else self.is_file() or self.is_folder()
        )

    def is_file(self) -> bool:
        if self.remote is None:
            return os.path.isfile(self.path)
        return bool(self.remote.get_file_info(self.path).is_file)

    def is_folder(self) -> bool:
        if self.remote is None:
            return os.path.isdir(self.path)
        return bool(self.remote.get_file_info(self.path).type.name == "Directory")

    def read(self) -> bytes:
        if self.remote is None:
            with open(self.path, "rb") as file:
                return file.read()
        with self.remote.open_input_stream(self.path, compression=None) as stream:
            return bytes(stream.read())

    def files(self, recursive: bool = True) -> list[str]:
        """Returns the sorted, relative paths of a folder's files; none if it is no folder."""
        from pyarrow import fs

        if not self.is_folder():
            return []
        found = self.system.get_file_info(fs.FileSelector(self.path, recursive=recursive))
        paths = (info.path for info in found if info.type.name != "Directory")
        return sorted(
            path.lstrip("/").removeprefix(self.path.lstrip("/")).lstrip("/") for path in paths
        )
