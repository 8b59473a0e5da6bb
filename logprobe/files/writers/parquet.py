"""Writes rows and their results as Parquet, a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import constrained_batches

from logprobe.aliases import Json
from logprobe.errors import LogprobeError
from logprobe.files.items.results import ResultColumns
from logprobe.files.readers.arrow_tables import table_batches
from logprobe.files.readers.formats import Records
from logprobe.files.readers.parquet import BATCH_BYTES
from logprobe.files.readers.records import cell_text, dump_json
from logprobe.files.readers.source import Source
from logprobe.files.writers.arrow_types import to_python
from logprobe.files.writers.layouts import InputColumns, Layout, conform
from logprobe.files.writers.result_types import output_schema, with_results
from logprobe.files.writers.sparse_fields import Columns

SharedLayout = tuple[Layout, Columns | None]  # a corpus's, with one input's part in it

BATCH_ROWS = 512


def write_parquet(
    source: Source,
    records: Records,
    added: ResultColumns,
    run_record: Json,
    results: Callable[[], Iterator[Json]],
    file: IO[bytes],
    shared: SharedLayout | None,
) -> None:
    if shared is None:
        own = InputColumns.of(source, records, added.field)
        shared = Layout.of([own]), own.columns
    layout, columns = shared
    if columns is None:
        inputs = table_batches(source, records.format)
    else:
        inputs = _from_records(records, columns, layout)
    schema = output_schema(layout.schema, added, run_record)
    conforming = (conform(batch, layout.schema) for batch in inputs)
    try:
        write_batches(_with_results(conforming, results(), added, schema), schema, file)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise LogprobeError(f"{source.name} does not fit the output's columns: {error}") from error


def write_batches(batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: IO[bytes]) -> None:
    # Each group's least and greatest texts would stay in memory until the end.
    with pq.ParquetWriter(file, schema, write_statistics=False) as writer:
        for group in _batched(batches, lambda batch: batch.nbytes):
            writer.write_table(pa.Table.from_batches(group))
            pa.default_memory_pool().release_unused()  # or freed pages would add up


def _with_results(
    batches: Iterator[pa.RecordBatch],
    results: Iterator[Json],
    added: ResultColumns,
    schema: pa.Schema,
) -> Iterator[pa.RecordBatch]:
    """Yields the batches with their results, split where those are large."""
    for batch in batches:
        start = 0
        for part in _batched(islice(results, batch.num_rows)):
            yield with_results(batch.slice(start, len(part)), part, added, schema)
            start += len(part)


def _from_records(records: Records, columns: Columns, layout: Layout) -> Iterator[pa.RecordBatch]:
    for rows in _batched(columns.project(record.fields) for record in records):
        kinds = layout.inferred.items()
        yield pa.record_batch({n: _column([row.get(n) for row in rows], kind) for n, kind in kinds})


def _column(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    if kind is None:
        return pa.array(map(cell_text, values), pa.string())
    return pa.array(to_python(values), kind)


def _batched(
    values: Iterable[Any], size: Callable[[Any], int] = lambda row: len(dump_json(row))
) -> Iterator[tuple[Any, ...]]:
    return constrained_batches(values, BATCH_BYTES, BATCH_ROWS, size, strict=False)
