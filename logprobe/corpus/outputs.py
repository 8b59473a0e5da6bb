"""A corpus's outputs, and what lies beside them until the run is complete.

Every file appears by a rename, so its existence is the record that its work is done. Work that is
done twice gives the same file again, and so workers need no locks.
"""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from filelock import lock_descriptor

from logprobe.errors import LogprobeError
from logprobe.files.readers.locations import Location
from logprobe.files.resuming.marker import START_AGAIN, Marker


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

    def parts(self, name: str) -> Location:
        """Returns the folder of an output's scored parts."""
        return self.state / hashlib.sha256(os.fsencode(name)).hexdigest()[:32]

    def totals(self, name: str) -> Location:
        return self.state / f"{self.parts(name).base_name}.json"

    def existing(self) -> list[str]:
        """Returns the names of the files that a reader of the output would find."""
        if self.is_folder:
            return [name for name in self.given.files() if not name.startswith((".", "_"))]
        is_filled = self.given.is_file() and self.given.system.get_file_info(self.given.path).size
        return [self.given.base_name] if is_filled else []

    def resumed(self) -> Marker | None:
        """Returns the marker of an interrupted run, or None if the output is free."""
        marker = Marker.parse(read(self.marker), self.given.name) if self.marker.is_file() else None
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
        for file in (self.marker, *map(self.output, names)):
            if file.is_file():
                file.system.delete_file(file.path)
        self.state.system.delete_dir_contents(self.state.path, missing_dir_ok=True)

    def make_folders(self, name: str) -> None:
        for folder in (self.parts(name), self.output(name).parent):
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


def read(file: Location) -> bytes:
    with file.system.open_input_stream(file.path, compression=None) as stream:
        return bytes(stream.read())
