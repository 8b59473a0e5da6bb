"""The output: one JSON line per row. A file of them is its own record of how far a run got.

A table cannot be written so, for its columns are known only at the end and half a Parquet file is
none. Its results go to such a file beside it, from which it is made at last.
"""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import orjson

from serve_app.client.connection import Json
from serve_app.client.errors import LogprobeError
from serve_app.client.score.records import dump_json
from serve_app.client.score.rows import Row

_START_AGAIN = "Add --overwrite to start again, or name another --output."

# Writes the whole table, given a way to read all results.
TableWriter = Callable[[Callable[[], Iterator[Json]], IO[bytes]], None]


class Output:
    def __init__(self, file: IO[bytes], result_field: str | None, resumes: bool) -> None:
        """Without a `result_field`, a line has only the result and the row's line number."""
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

    def results(self) -> Iterator[Json]:
        self._file.seek(0)
        return (orjson.loads(line)[self._result_field or "result"] for line in self._file)

    def _line(self, row: Row, result: object) -> bytes:
        if self._result_field is None:
            return dump_json({"line": row.line, "result": result}) + b"\n"
        return dump_json(row.fields | {self._result_field: result}) + b"\n"

    def _result(self, line: bytes, row: Row | None, number: int) -> Json:
        changed = LogprobeError(f"Line {number} of the output is not its row's. {_START_AGAIN}")
        if row is None or not line.startswith(own := self._line(row, 0).removesuffix(b"0}\n")):
            raise changed
        try:
            result: Json = orjson.loads(line[len(own) :].removesuffix(b"}\n"))
        except ValueError as error:
            raise changed from error
        return result


@contextmanager
def open_output(
    path: Path | None, result_field: str, run: Json, overwrite: bool, table: TableWriter | None
) -> Iterator[Output]:
    """`run` is all that decides the results. It lies beside the output until that is complete."""
    field = None if table else result_field
    with ExitStack() as stack:
        if path is None or (path.exists() and not path.is_file()):
            stream = stack.enter_context(path.open("wb")) if path else sys.stdout.buffer
            lines = stack.enter_context(tempfile.TemporaryFile()) if table else stream
            yield (output := Output(lines, field, resumes=False))
            if table:
                table(output.results, stream)
                stream.flush()
            return
        marker = path.with_name(f"{path.name}.unfinished")
        journal = path.with_name(f"{path.name}.unfinished-rows")
        file = stack.enter_context(path.open("a+b"))
        _lock(file, path)
        resumes = not overwrite and (_size(path) > 0 or (marker.exists() and _size(journal) > 0))
        if resumes:
            _check_same_run(path, marker, run)
        else:
            file.truncate(0)
            journal.unlink(missing_ok=True)
            marker.write_bytes(orjson.dumps(run))
        lines = stack.enter_context(journal.open("a+b")) if table else file
        yield (output := Output(lines, field, resumes))
        if table:
            file.truncate(0)  # an earlier run may have ended while writing it
            file.seek(0)
            table(output.results, file)
            file.flush()
        os.fsync(file.fileno())
        marker.unlink(missing_ok=True)
    journal.unlink(missing_ok=True)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _check_same_run(path: Path, marker: Path, run: Json) -> None:
    try:
        earlier = orjson.loads(marker.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise LogprobeError(f"{path} exists and is no interrupted run. {_START_AGAIN}") from error
    run, earlier = map(_comparable, (run, earlier))
    if differences := [name for name in run | earlier if run.get(name) != earlier.get(name)]:
        raise LogprobeError(
            f"{path} is from an interrupted run that differs in: {', '.join(differences)}. "
            + _START_AGAIN
        )


def _comparable(run: Json) -> Json:
    """Version 0.1.0 wrote utf-8 and utf-16-le for what are now utf-8-sig and utf-16."""
    return run | {"--encoding": re.sub(r"-(sig|le|be)$", "", str(run.get("--encoding")))}


def _lock(file: IO[bytes], path: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise LogprobeError(f"Another run is writing {path}.") from error
    except OSError:
        pass  # some network file systems have no locks
