"""The output: one JSON line per row. A file of them is its own record of how far a run got."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import orjson

from serve_app.client.score.client import Json
from serve_app.client.score.errors import ScoreError
from serve_app.client.score.records import dump_json
from serve_app.client.score.rows import Row

_START_AGAIN = "Add --overwrite to start again, or name another --output."


class Output:
    def __init__(self, file: BinaryIO, result_field: str, resumes: bool = False) -> None:
        self.resumes = resumes
        self._file = file
        self._result_field = result_field

    def write(self, scored: list[tuple[Row, Json]]) -> None:
        self._file.write(b"".join(self._line(row, result) for row, result in scored))
        self._file.flush()

    def finished(self, rows: Iterator[Row]) -> Iterator[Json]:
        """The results of an interrupted run. Their rows are taken off `rows`."""
        if not self.resumes:
            return
        self._file.seek(0)
        end = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):
                break  # the run ended while writing it
            yield self._result(line, next(rows, None), number)
            end += len(line)
        self._file.seek(end)
        self._file.truncate()

    def _line(self, row: Row, result: object) -> bytes:
        return dump_json(row.fields | {self._result_field: result}) + b"\n"

    def _result(self, line: bytes, row: Row | None, number: int) -> Json:
        changed = ScoreError(f"Line {number} of the output is not its row's. {_START_AGAIN}")
        if row is None or not line.startswith(own := self._line(row, 0).removesuffix(b"0}\n")):
            raise changed
        try:
            result: Json = orjson.loads(line[len(own) :].removesuffix(b"}\n"))
        except ValueError as error:
            raise changed from error
        return result


@contextmanager
def open_output(
    path: Path | None, result_field: str, run: Json, overwrite: bool
) -> Iterator[Output]:
    """`run` is all that decides the results. It lies beside the output until that is complete."""
    if path is None:
        yield Output(sys.stdout.buffer, result_field)
        return
    if path.exists() and not path.is_file():
        with path.open("wb") as stream:
            yield Output(stream, result_field)
        return
    marker = path.with_name(f"{path.name}.unfinished")
    with path.open("a+b") as file:
        _lock(file, path)
        resumes = path.stat().st_size > 0 and not overwrite
        if resumes:
            _check_same_run(path, marker, run)
        else:
            file.truncate(0)
            marker.write_bytes(orjson.dumps(run))
        yield Output(file, result_field, resumes)
        os.fsync(file.fileno())
        marker.unlink(missing_ok=True)


def _check_same_run(path: Path, marker: Path, run: Json) -> None:
    try:
        earlier = orjson.loads(marker.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise ScoreError(f"{path} exists and is no interrupted run. {_START_AGAIN}") from error
    if differences := [name for name in run | earlier if run.get(name) != earlier.get(name)]:
        raise ScoreError(
            f"{path} is from an interrupted run that differs in: {', '.join(differences)}. "
            + _START_AGAIN
        )


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise ScoreError(f"Another run is writing {path}.") from error
    except OSError:
        pass  # some network file systems have no locks
