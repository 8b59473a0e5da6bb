"""Rows and their results as a Parquet file, written a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from serve_app.client.connection import Json
from serve_app.client.score.formats import Records
from serve_app.client.score.parquet_input import BATCH_ROWS, parquet_batches
from serve_app.client.score.records import Number, spell
from serve_app.client.score.source import Source

_TEXT, _FLOAT, _WHOLE = pa.string(), pa.float64(), pa.int64()
_MISFIT = (pa.ArrowException, OverflowError, ValueError, TypeError)
# A column whose first values are empty or null would not show its type.
_KNOWN_TYPES = {
    **dict.fromkeys(("perplexity", "bits_per_byte", "logprob", "corrected_logprob"), _FLOAT),
    "warnings": pa.list_(_TEXT),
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
    batches = parquet_batches(source) if records.format == "parquet" else _typed(records)
    remaining, writer = results(), None
    for own in batches:
        column = pa.array(list(islice(remaining, own.num_rows)), field.type)
        batch = own.append_column(field, column)
        # Each group's least and greatest texts would stay in memory until the end.
        writer = writer or pq.ParquetWriter(file, batch.schema, write_statistics=False)
        writer.write_batch(batch)
    assert writer is not None
    writer.close()


def _result_type(results: Iterator[Json]) -> pa.DataType:
    kind = pa.struct([])
    for batch in _batched(results):
        kind = _common(kind, pa.infer_type(batch))
    scored = [field for field in kind if field.name not in ("error", "line")]
    return _known(pa.struct([*scored, ("error", _TEXT), ("line", _WHOLE)]))


def _known(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(own.name, _KNOWN_TYPES.get(own.name, _known(own.type))) for own in kind])
    return pa.list_(_known(kind.value_type)) if pa.types.is_list(kind) else kind


def _typed(records: Records) -> Iterator[pa.RecordBatch]:
    """A field that no one type fits becomes text: strings as they are, the rest as JSON."""
    kinds: dict[str, pa.DataType | None] = {}
    for rows in _batched(record.fields for record in records):
        for name in {name: None for row in rows for name in row}:
            kinds[name] = _widened(kinds.get(name, pa.null()), [row.get(name) for row in rows])
    # A type that later rows have widened may no longer hold the earlier ones exactly.
    for rows in _batched(record.fields for record in records):
        for name, kind in kinds.items():
            if kind is not None and _exactly([row.get(name) for row in rows], kind) is None:
                kinds[name] = None
    for rows in _batched(record.fields for record in records):
        columns = {name: _column([row.get(name) for row in rows], kinds[name]) for name in kinds}
        # A batch without columns has no length.
        yield pa.record_batch(columns or {"text": pa.nulls(len(rows), _TEXT)})


def _widened(kind: pa.DataType | None, values: list[Any]) -> pa.DataType | None:
    try:
        wider = None if kind is None else _common(kind, pa.array(_plain(values)).type)
    except _MISFIT:
        return None
    return None if "struct<>" in str(wider) else wider  # Parquet has no empty objects


def _common(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    schemas = [pa.schema([("value", kind)]) for kind in (left, right)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _exactly(values: list[Any], kind: pa.DataType) -> pa.Array | None:
    try:
        return pa.array(_plain(values), kind)
    except _MISFIT:
        return None


def _column(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    return pa.array(map(spell, values), _TEXT) if kind is None else _exactly(values, kind)


def _plain(value: Any) -> Any:
    if isinstance(value, Number):
        is_whole = value.spelling.lstrip("-").isdecimal()
        return int(value.spelling) if is_whole else float(value.spelling)
    if isinstance(value, bool):
        return pa.scalar(value)  # among floats, pyarrow would take Python's for 1.0
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _batched(rows: Iterable[Json]) -> Iterator[list[Json]]:
    remaining = iter(rows)
    return iter(lambda: list(islice(remaining, BATCH_ROWS)), [])
