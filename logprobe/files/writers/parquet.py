"""Writes rows and their results as Parquet, a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import constrained_batches

from logprobe.aliases import Json
from logprobe.files.readers.formats import Records
from logprobe.files.readers.parquet import BATCH_BYTES, parquet_batches
from logprobe.files.readers.records import cell_text, dump_json
from logprobe.files.readers.source import Source
from logprobe.files.readers.tables import name_key
from logprobe.files.writers.arrow_types import FieldType, to_python
from logprobe.files.writers.sparse_fields import Columns

BATCH_ROWS = 512

_TEXT, _FLOAT, _INTEGER = pa.string(), pa.float64(), pa.int64()
# A column whose values are all empty or null would not show its type.
_KNOWN_TYPES = {
    **dict.fromkeys(("perplexity", "bits_per_byte", "logprob", "corrected_logprob"), _FLOAT),
    "warnings": pa.list_(_TEXT),
    "start_token": _TEXT,
    "correct": pa.bool_(),
}


def write_parquet(
    source: Source,
    records: Records,
    result_field: str,
    results: Callable[[], Iterator[Json]],
    file: IO[bytes],
) -> None:
    """Writes the table. The columns of a Parquet input keep their types."""
    field = pa.field(result_field, _result_type(results()))
    is_parquet = records.format == "parquet"
    inputs = parquet_batches(source) if is_parquet else _from_records(records, result_field)
    batches = _with_results(inputs, results(), field)
    first = next(batches)
    # Each group's least and greatest texts would stay in memory until the end.
    with pq.ParquetWriter(file, first.schema, write_statistics=False) as writer:
        for group in _batched(chain([first], batches), lambda batch: batch.nbytes):
            writer.write_table(pa.Table.from_batches(group))
            pa.default_memory_pool().release_unused()  # or freed pages would add up


def _with_results(
    batches: Iterator[pa.RecordBatch], results: Iterator[Json], field: pa.Field
) -> Iterator[pa.RecordBatch]:
    """Yields the batches with a column of results, split where those are large."""
    for batch in batches:
        start = 0
        for part in _batched(islice(results, batch.num_rows)):
            yield batch.slice(start, len(part)).append_column(field, pa.array(part, field.type))
            start += len(part)


def _result_type(results: Iterator[Json]) -> pa.DataType:
    schema = pa.schema([])
    for batch in _batched(results):
        schemas = [schema, pa.schema(list(pa.infer_type(batch)))]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    scored = [field for field in schema if field.name not in ("error", "line")]
    return _fill_types(pa.struct([*scored, ("error", _TEXT), ("line", _INTEGER)]))


def _fill_types(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(f.name, _KNOWN_TYPES.get(f.name, _fill_types(f.type))) for f in kind])
    return pa.list_(_fill_types(kind.value_type)) if pa.types.is_list(kind) else kind


def _from_records(records: Records, result_field: str) -> Iterator[pa.RecordBatch]:
    """Yields the records as batches. A field with no Arrow type becomes text or JSON."""
    columns = Columns.of(records, result_field)
    scored, count = set(map(name_key, records.scored)), 0
    field_types = {name: FieldType(name, name_key(name) in scored) for name in columns.dense}
    for record in records:
        count += 1
        for name in record.fields.keys() & field_types.keys():
            field_types[name].add(record.fields[name])
    kinds = {name: field_type.arrow_type(count) for name, field_type in field_types.items()}
    for rows in _batched(columns.project(record.fields) for record in records):
        arrays = {n: _column([row.get(n) for row in rows], kinds.get(n)) for n in columns.names}
        # A batch without columns has no length.
        yield pa.record_batch(arrays or {"text": pa.nulls(len(rows), _TEXT)})


def _column(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    if kind is None:
        return pa.array(map(cell_text, values), _TEXT)
    return pa.array(to_python(values), kind)


def _batched(
    values: Iterable[Any], size: Callable[[Any], int] = lambda row: len(dump_json(row))
) -> Iterator[tuple[Any, ...]]:
    return constrained_batches(values, BATCH_BYTES, BATCH_ROWS, size, strict=False)
