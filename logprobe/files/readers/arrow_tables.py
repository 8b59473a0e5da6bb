"""The batches and records of a Parquet or Arrow file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import pyarrow as pa

from logprobe.errors import LogprobeError
from logprobe.files.readers import parquet
from logprobe.files.readers.arrow_padding import Path, Unpadding, fractions_in, has_rendered_floats
from logprobe.files.readers.arrow_values import rows_of
from logprobe.files.readers.records import Record
from logprobe.files.readers.source import ARROW_FILE, Source
from logprobe.files.readers.tables import name_key

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_MAX_ROWS = 512


def table_batches(source: Source, form: str) -> Iterator[pa.RecordBatch]:
    """Yields the rows in small batches. `form` is `parquet` or `arrow`."""
    with source.binary() as data, _reported_as_unreadable(source, form):
        batches = parquet.batches(data, source.name) if form == "parquet" else _arrow_batches(data)
        for batch in batches:
            if len(set(names := batch.schema.names)) < len(names):
                raise LogprobeError(f"{source.name}: two columns have the same name.")
            yield batch


def table_records(source: Source, form: str, scored: list[str]) -> Iterator[Record]:
    """Yields the records, each with its row number as its line."""
    number, unpadded, batches = 0, None, partial(table_batches, source, form)
    with _reported_as_unreadable(source, form):
        for batch in batches():
            if unpadded is None:
                fields = scored_fields(batch.schema, scored)
                unpadded = Unpadding(fields, _fractions(batches, fields))
            for row in rows_of(batch):
                yield Record(number := number + 1, row, restored=unpadded(row))


def scored_fields(schema: pa.Schema, scored: list[str]) -> list[pa.Field]:
    names = set(map(name_key, scored))
    return [field for field in schema if name_key(field.name) in names]


def _fractions(batches: Callable[[], Iterator[pa.RecordBatch]], fields: list[Any]) -> set[Path]:
    floats = [field for field in fields if has_rendered_floats(field.type, (field.name,))]
    return {
        path
        for batch in (batches() if floats else ())
        for row in rows_of(batch.select([field.name for field in floats]))
        for field in floats
        for path in fractions_in(row[field.name], field.type, (field.name,))
    }


def _arrow_batches(data: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """Reads Arrow's file format, which is also Feather's, or its stream, which `datasets` saves."""
    is_file = data.read(len(ARROW_FILE)) == ARROW_FILE
    data.seek(-len(_END_OF_STREAM), os.SEEK_END)
    if not is_file and data.read() != _END_OF_STREAM:  # pyarrow would end without a word
        raise ValueError("it lacks the mark of its end, so it may be cut off.")
    data.seek(0)
    reader = pa.ipc.open_file(data) if is_file else pa.ipc.open_stream(data)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch.validate(full=True)  # damaged offsets would be followed into other memory
        fitting = parquet.BATCH_BYTES * batch.num_rows // max(batch.nbytes, 1)
        step = min(max(fitting, 1), _MAX_ROWS)
        yield from (batch.slice(start, step) for start in range(0, batch.num_rows, step))


@contextmanager
def _reported_as_unreadable(source: Source, form: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise LogprobeError(f"{source.name} cannot be read as {form.title()}: {error}") from error
