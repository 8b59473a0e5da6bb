"""A corpus's inputs: each is surveyed once, and then read in parts that any worker can score."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from more_itertools import consume

from logprobe.errors import LogprobeError
from logprobe.files.items.labels import Labels
from logprobe.files.items.rows import Row, Rows
from logprobe.files.readers.formats import Records
from logprobe.files.readers.locations import Location
from logprobe.files.readers.source import Source, open_source
from logprobe.files.writers.layouts import InputColumns
from logprobe.files.writers.sparse_fields import Columns
from logprobe.runs.rows import builder_for, read_records, read_rows

# A part is what an interruption loses, and what a worker takes at a time. Each costs a file.
_PARTS, _LEAST_BYTES, _MOST_BYTES, _MOST_ROWS = 32, 32 << 10, 1 << 20, 4096
_MOST_IMAGE_ROWS = 32  # a path, or an image that Parquet stores once, is far smaller than its work


@dataclass(frozen=True)
class Failure:
    """An input cannot be read. The others go on."""

    name: str
    message: str


@dataclass(frozen=True)
class Shard:
    name: str  # of its output
    input: Location
    digest: str
    format: str
    rows: int
    part_rows: int
    labels: Labels
    columns: Columns | None  # of its fields in Parquet, unless it has columns of its own

    @property
    def identity(self) -> str:
        """What its rows depend on besides the flags. A file's name may choose its format."""
        return f"{self.digest}-{self.format}"

    def spans(self, step: int = 1) -> Iterator[range]:
        """Yields the rows of each part, which depend on the input alone. A `step` of -1 begins
        with the last."""
        firsts = range(0, self.rows, self.part_rows)[::step]
        return (range(first, min(first + self.part_rows, self.rows)) for first in firsts)

    @contextmanager
    def open(self, flags: Namespace) -> Iterator[tuple[Source, Records]]:
        with open_source(self.input, flags.encoding) as source:
            if source.digest != self.digest:
                raise LogprobeError(f"{source.name} changed during the run. Put it back to resume.")
            yield source, read_records(source, flags)


@dataclass(frozen=True)
class Survey:
    shard: Shard
    columns: InputColumns
    notes: list[str]


@dataclass(frozen=True)
class Part:
    shard: Shard
    span: range
    rows: list[Row]


def survey(flags: Namespace, task: tuple[str, Location]) -> Iterator[Survey | Failure]:
    """Reads a whole input, given with the name of its output, and yields what it has found."""
    name, location = task
    try:
        with open_source(location, flags.encoding) as source:
            rows, notes = read_rows(source, flags)
            columns = InputColumns()
            if flags.output_format == "parquet":
                columns = InputColumns.of(source, rows.records, flags.result_field)
    except (LogprobeError, OSError) as error:
        yield failure(name, location, error)
        return
    part_bytes = min(max(source.size // _PARTS, _LEAST_BYTES), _MOST_BYTES)
    most_rows = _MOST_IMAGE_ROWS if flags.image_field else _MOST_ROWS
    part_rows = min(max(part_bytes * rows.count // max(source.size, 1), 1), most_rows)
    facts = source.digest, rows.records.format, rows.count, part_rows, rows.labels, columns.columns
    yield Survey(
        Shard(name, location, *facts), columns, notes if rows.count else ["It has no rows."]
    )


def read_parts(flags: Namespace, task: tuple[Shard, list[range]]) -> Iterator[Part | Failure]:
    """Yields these parts of a shard, in one pass over it."""
    shard, spans = task
    try:
        with shard.open(flags) as (source, records):
            rows = Rows(records, builder_for(source, flags), shard.labels)
            remaining, position = iter(records), 0
            for span in spans:
                consume(remaining, span.start - position)
                own = map(rows.row, islice(remaining, len(span)))
                yield Part(shard, span, [replace(row, fields={}) for row in own])
                position = span.stop
    except (LogprobeError, OSError) as error:
        yield failure(shard.name, shard.input, error)


def failure(name: str, location: Location, error: Exception) -> Failure:
    message = str(error)
    return Failure(name, message if location.name in message else f"{location.name}: {message}")
