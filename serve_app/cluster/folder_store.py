"""A store in a folder, for a server on one machine. It is much quicker than Ray's for weights."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

_UNFINISHED = "#"  # which `quote` never leaves in a name


@dataclass(frozen=True)
class FolderStore:
    """A `ByteStore` with a file for each key, which appears whole or not at all."""

    folder: str

    def read(self, key: str) -> bytes | None:
        try:
            return self._path(key).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, key: str, value: bytes | memoryview, overwrite: bool = True) -> bool:
        path = self._path(key)
        draft = path.with_name(_UNFINISHED + uuid.uuid4().hex)
        try:
            draft.write_bytes(value)
            os.link(draft, path)
        except FileExistsError:
            if overwrite:
                draft.replace(path)
            return False
        finally:
            draft.unlink(missing_ok=True)
        return True

    def delete(self, key: str) -> bool:
        try:
            self._path(key).unlink()
        except FileNotFoundError:
            return False
        return True

    def keys(self, prefix: str) -> list[str]:
        start = quote(prefix, safe="")
        return [unquote(name) for name in os.listdir(self.folder) if name.startswith(start)]

    def _path(self, key: str) -> Path:
        return Path(self.folder, quote(key, safe=""))
