"""Writes the output, one JSON line per row, which is also the record of how far a run got.

A table cannot be written that way: its columns are known only at the end, and half a Parquet file
is unreadable. Its results go to a journal of JSON lines, from which the table is made at the end.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import orjson
from filelock import lock_descriptor

from logprobe.aliases import Json
from logprobe.errors import LogprobeError
from logprobe.files.items.results import ResultColumns
from logprobe.files.items.rows import Row
from logprobe.files.readers.records import dump_json
from logprobe.files.resuming.marker import START_AGAIN, Marker
from logprobe.files.writers.json_lines import json_line

_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet"}
_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".gz", ".zst", ".bz2", ".xz", ".zip")

# Writes the whole table, given a way to read all results.
TableWriter = Callable[[Callable[[], Iterator[Json]], IO[bytes]], None]


def output_format(path: Path | None, named: str | None, overwrite: bool) -> str:
    """Returns the format that is named, or else the one for the file's name."""
    if named is not None or path is None:
        return named or "jsonl"
    has_rows = _size(path) or _size(journal_beside(path))
    resumed = Marker.read(path) if has_rows and not overwrite else None
    if resumed is not None and resumed.run.get("--output-format") is None:
        return "jsonl"  # an interrupted run goes on as it began
    return format_by_name(path.name)


def names_a_format(name: str) -> bool:
    return Path(name).suffix.lower() in (*_BY_SUFFIX, *_NOT_WRITTEN, ".jsonl")


def format_by_name(name: str) -> str:
    if (suffix := Path(name).suffix.lower()) in _NOT_WRITTEN:
        raise LogprobeError(
            f"No {suffix} file is written. End the name of --output in .jsonl, .csv, .tsv or "
            ".parquet, or give --output-format."
        )
    return _BY_SUFFIX.get(suffix, "jsonl")


class Output:
    def __init__(
        self,
        file: IO[bytes],
        added: ResultColumns | None,
        resumed: Marker | None = None,
        journal: Path | None = None,
    ) -> None:
        """Without `added` the file is a journal, whose lines have only the result and the row's
        line number. `resumed` is the marker of the run that is resumed."""
        self.resumed = resumed
        self._file, self._added, self._journal = file, added, journal

    @property
    def is_journal(self) -> bool:
        return self._added is None

    @property
    def _result_field(self) -> str:
        return "result" if self._added is None else self._added.field

    def write(self, scored: list[tuple[Row, Json]]) -> None:
        self._file.write(b"".join(self._line(row, result) for row, result in scored))
        self._file.flush()

    def stored_rows(self, rows: Iterator[Row]) -> Iterator[tuple[Row, Json]]:
        """Yields the rows that an interrupted run wrote, with their results, advancing `rows`."""
        if self.resumed is None:
            return
        self._file.seek(0)
        end = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):
                break  # the run ended while writing it
            yield self._stored(line, next(rows, None), number)
            end += len(line)
        self._file.seek(end)
        self._file.truncate()

    def results(self) -> Iterator[Json]:
        self._file.seek(0)
        return (orjson.loads(line)[self._result_field] for line in self._file)

    @contextmanager
    def rewriting(self) -> Iterator["Output"]:
        """Yields a new journal. Once it is whole, it takes the place of the stored rows."""
        assert self._journal is not None
        new = self._journal.with_name(f"{self._journal.name}-new")
        with new.open("wb") as file:
            yield Output(file, None)
            os.fsync(file.fileno())
        new.replace(self._journal)
        self.close_journal()
        self._file, self._added = self._journal.open("a+b"), None

    def close_journal(self) -> None:
        if self.is_journal:
            self._file.close()

    def _line(self, row: Row, result: Json) -> bytes:
        if self._added is None:
            return dump_json({"line": row.line, "result": result}) + b"\n"
        return json_line(row.fields, self._added, result)

    def _stored(self, line: bytes, row: Row | None, number: int) -> tuple[Row, Json]:
        changed = LogprobeError(f"Line {number} of the output is another row's. {START_AGAIN}")
        if row is None:
            raise changed
        try:
            # The empty result is the line's last object: only nulls may follow it.
            if line.startswith(prefix := self._line(row, {}).rpartition(b"{}")[0]):
                return row, orjson.loads(b'{"":' + line[len(prefix) :])[""]
            stored = orjson.loads(line)
            result = stored.pop(self._result_field)
        except (ValueError, KeyError, AttributeError, TypeError) as error:
            raise changed from error
        # Version 1 wrote some of Parquet's types differently, but not its texts and integers.
        exact = {name: value for name, value in row.fields.items() if isinstance(value, str | int)}
        if not exact or list(stored) != list(row.fields) or stored != stored | exact:
            raise changed
        return row, result


@contextmanager
def open_output(
    path: Path | None,
    in_lines: ResultColumns | None,
    marker: Marker,
    overwrite: bool,
    table: TableWriter,
) -> Iterator[Output]:
    """Opens the output, and keeps the marker beside it until it is complete. With `in_lines`, each
    row is written as it comes. Otherwise the `table` is written at the end."""
    with ExitStack() as stack:
        if path is None or (path.exists() and not path.is_file()):
            stream = stack.enter_context(path.open("wb")) if path else sys.stdout.buffer
            lines = stream if in_lines else stack.enter_context(tempfile.TemporaryFile())
            yield (output := Output(lines, in_lines))
            if output.is_journal:
                table(output.results, stream)
                stream.flush()
            return
        journal = journal_beside(path)
        file = stack.enter_context(path.open("a+b"))
        with suppress(OSError):  # some network file systems have no locks
            if not lock_descriptor(file.fileno(), blocking=False):
                raise LogprobeError(f"Another run is writing {path}.")
        is_marked, resumed = Marker.beside(path).exists(), None
        if not overwrite and (_size(path) > 0 or (is_marked and _size(journal) > 0)):
            if (resumed := Marker.read(path)) is None:
                raise LogprobeError(f"{path} exists and is not an unfinished run. {START_AGAIN}")
            marker.check_resumes(resumed, path)
        else:
            file.truncate(0)
            journal.unlink(missing_ok=True)
            marker.write(path)
        if in_lines is None or journal.exists():  # JSON Lines have one once they were rewritten
            output = Output(journal.open("a+b"), None, resumed, journal)
        else:
            output = Output(file, in_lines, resumed, journal)
        stack.callback(output.close_journal)
        yield output
        if output.is_journal:
            file.truncate(0)  # an earlier run may have ended while writing it
            file.seek(0)
            try:
                table(output.results, file)
            except BaseException:
                file.truncate(0)  # Parquet's writer closes half a table as a valid one
                raise
            file.flush()
        os.fsync(file.fileno())
        Marker.beside(path).unlink(missing_ok=True)
    journal.unlink(missing_ok=True)


def journal_beside(output: Path) -> Path:
    return output.with_name(f"{output.name}.unfinished-rows")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
