"""A corpus's outputs, and what lies beside them until the run is complete.

Every file appears by a rename, so its existence is the record that its work is done. Work that is
done twice gives the same file again, and so workers need no locks.
"""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import lock_descriptor

from logprobe.corpus.shards import Shard
from logprobe.errors import LogprobeError
from logprobe.files.readers.locations import Location
from logprobe.files.readers.run_records import record_beside
from logprobe.files.resuming.marker import START_AGAIN, Marker
from logprobe.files.resuming.output import journal_beside

_SKIPPED = re.compile(r"(^|/)[._]")


@dataclass(frozen=True)
class Outputs:
    given: Location  # by --output
    is_folder: bool
    umask: int  # the driver's, since a worker has Ray's

    @classmethod
    def at(cls, given: Location, is_folder: bool) -> "Outputs":
        os.umask(umask := os.umask(0o077))
        return cls(given, is_folder, umask)

    @property
    def state(self) -> Location:
        """The folder of what is unfinished. The readers of a table skip a name with a dot."""
        if self.is_folder:
            return self.given / ".unfinished"
        return self.given.parent / f"{self.given.base_name}.unfinished-parts"

    @property
    def marker(self) -> Location:
        return self.state / "run.json"

    def output(self, name: str) -> Location:
        return self.given / name if self.is_folder else self.given

    def parts(self, shard: Shard) -> Location:
        """Returns the folder of a shard's scored parts. A mended input gets another."""
        key = os.fsencode(f"{shard.name}/{shard.identity}")
        return self.state / hashlib.sha256(key).hexdigest()[:32]

    def totals(self, shard: Shard) -> Location:
        return self.state / f"{self.parts(shard).base_name}.json"

    def existing(self) -> list[str]:
        """Returns the names of the files that a reader of the output would find."""
        if self.is_folder:
            return [name for name in self.given.files() if not _SKIPPED.search(name)]
        is_filled = self.given.is_file() and self.given.system.get_file_info(self.given.path).size
        return [self.given.base_name] if is_filled else []

    def resumed(self) -> Marker | None:
        """Returns the marker of an interrupted run, or None if the output is free."""
        if self._is_local_file and Marker.beside(Path(self.given.path)).exists():
            raise LogprobeError(
                f"{self.given.name} is from an interrupted run without --workers, and resumes only "
                f"so. {START_AGAIN}"
            )
        marker = (
            Marker.parse(self.marker.read(), self.given.name) if self.marker.is_file() else None
        )
        if marker is None and self.existing():
            raise LogprobeError(
                f"{self.given.name} exists and is not an unfinished run. {START_AGAIN}"
            )
        return marker

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps out another run, where the file system has locks."""
        self.state.system.create_dir(self.state.path)
        if self.state.remote is not None:
            yield
            return
        descriptor = os.open(self.state.path, os.O_RDONLY)
        try:
            with suppress(OSError):
                if not lock_descriptor(descriptor, blocking=False):
                    raise LogprobeError(f"Another run is writing {self.given.name}.")
            yield
        finally:
            os.close(descriptor)

    def clear(self, names: list[str]) -> None:
        """Removes these outputs, and all that an earlier run has left unfinished."""
        outputs = list(map(self.output, names))
        for file in (self.marker, *outputs, *map(record_beside, outputs)):
            if file.is_file():
                file.system.delete_file(file.path)
        self.state.system.delete_dir_contents(self.state.path, missing_dir_ok=True)
        if self._is_local_file:  # last, since without its marker half an output would look whole
            for beside in (Marker.beside, journal_beside):
                beside(Path(self.given.path)).unlink(missing_ok=True)

    def make_folders(self, shard: Shard) -> None:
        for folder in (self.parts(shard), self.output(shard.name).parent):
            if not folder.is_folder():
                folder.system.create_dir(folder.path)

    @contextmanager
    def replacing(self, target: Location) -> Iterator[IO[bytes]]:
        """Opens a file that takes the target's place once it is whole."""
        new = self.state / f"{uuid.uuid4().hex}.new"
        try:
            if new.remote is None:
                with open(new.path, "wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                os.chmod(new.path, 0o666 & ~self.umask)
            else:
                with new.remote.open_output_stream(new.path, compression=None) as file:
                    yield file
            new.system.move(new.path, target.path)
        except BaseException:
            with suppress(OSError):
                new.system.delete_file(new.path)
            raise

    def write(self, target: Location, data: bytes) -> None:
        with self.replacing(target) as file:
            file.write(data)

    def complete(self) -> None:
        self.state.system.delete_file(self.marker.path)  # first, since it vouches for the rest
        self.state.system.delete_dir(self.state.path)

    @property
    def _is_local_file(self) -> bool:
        """Whether a run in one pass could have written it."""
        return not self.is_folder and self.given.remote is None
