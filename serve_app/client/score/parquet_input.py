"""The records of a Parquet file, read a few at a time."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from serve_app.client.errors import LogprobeError
from serve_app.client.score.records import Record, dump_json
from serve_app.client.score.source import Source

BATCH_ROWS = 512


def parquet_batches(source: Source) -> Iterator[pa.RecordBatch]:
    with source.binary() as data:
        try:
            # Without these options it holds a whole row group, which may be the whole file.
            file = pq.ParquetFile(data, buffer_size=1 << 16, pre_buffer=False)
            if len(set(names := file.schema_arrow.names)) < len(names):
                raise LogprobeError(f"{source.name}: two columns have the same name.")
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise _unreadable(source, error) from error


def parquet_records(source: Source) -> Iterator[Record]:
    """A row's number stands for its line."""
    number = 0
    for batch in parquet_batches(source):
        try:
            rows = batch.to_pylist(maps_as_pydicts="strict")
            dump_json(rows)  # it cannot write a map whose keys are bytes
        except (ValueError, KeyError, OverflowError, TypeError) as error:
            raise _unreadable(source, error) from error
        for fields in rows:
            yield Record(number := number + 1, fields)


def _unreadable(source: Source, error: Exception) -> LogprobeError:
    return LogprobeError(f"{source.name} cannot be read as Parquet: {error}")
