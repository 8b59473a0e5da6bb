"""Rows and their results as a Parquet file, written a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import constrained_batches

from logprobe.aliases import Json
from logprobe.files.readers.formats import Records
from logprobe.files.readers.parquet import BATCH_BYTES, parquet_batches
from logprobe.files.readers.records import dump_json, spell
from logprobe.files.readers.source import Source
from logprobe.files.readers.tables import plain_name
from logprobe.files.writers.arrow_types import FieldShape, plain
from logprobe.files.writers.sparse_fields import Columns

BATCH_ROWS = 512

_TEXT, _FLOAT, _WHOLE = pa.string(), pa.float64(), pa.int64()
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
    """Parquet's own columns pass through with their types."""
    field = pa.field(result_field, _result_type(results()))
    own = parquet_batches(source) if records.format == "parquet" else _typed(records, result_field)
    batches = _with_results(own, results(), field)
    first = next(batches)
    # Each group's least and greatest texts would stay in memory until the end.
    with pq.ParquetWriter(file, first.schema, write_statistics=False) as writer:
        for group in _batched(chain([first], batches), lambda batch: batch.nbytes):
            writer.write_table(pa.Table.from_batches(group))
            pa.default_memory_pool().release_unused()  # or freed pages would add up


def _with_results(
    batches: Iterator[pa.RecordBatch], results: Iterator[Json], field: pa.Field
) -> Iterator[pa.RecordBatch]:
    """A batch is cut where its results are large, as with every token's."""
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
    return _known(pa.struct([*scored, ("error", _TEXT), ("line", _WHOLE)]))


def _known(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(own.name, _KNOWN_TYPES.get(own.name, _known(own.type))) for own in kind])
    return pa.list_(_known(kind.value_type)) if pa.types.is_list(kind) else kind


def _typed(records: Records, result_field: str) -> Iterator[pa.RecordBatch]:
    """A field without a type becomes text: strings as they are, the rest as JSON."""
    columns = Columns.of(records, result_field)
    scored, count = set(map(plain_name, records.scored)), 0
    shapes = {name: FieldShape(name, plain_name(name) in scored) for name in columns.own}
    for record in records:
        count += 1
        for name in record.fields.keys() & shapes.keys():
            shapes[name].add(record.fields[name])
    kinds = {name: shape.arrow_type(count) for name, shape in shapes.items()}
    for rows in _batched(columns.gathered(record.fields) for record in records):
        arrays = {n: _column([row.get(n) for row in rows], kinds.get(n)) for n in columns.names}
        # A batch without columns has no length.
        yield pa.record_batch(arrays or {"text": pa.nulls(len(rows), _TEXT)})


def _column(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    return pa.array(map(spell, values), _TEXT) if kind is None else pa.array(plain(values), kind)


def _batched(
    values: Iterable[Any], size: Callable[[Any], int] = lambda row: len(dump_json(row))
) -> Iterator[tuple[Any, ...]]:
    return constrained_batches(values, BATCH_BYTES, BATCH_ROWS, size, strict=False)
