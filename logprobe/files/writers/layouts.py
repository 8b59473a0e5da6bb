"""Finds the columns in which Parquet holds the rows of one input, or those of several alike."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from logprobe.files.readers.arrow_tables import table_batches
from logprobe.files.readers.arrow_values import values_of
from logprobe.files.readers.formats import ARROW_FORMATS, Records
from logprobe.files.readers.records import cell_text
from logprobe.files.readers.source import Source
from logprobe.files.readers.tables import name_key
from logprobe.files.writers.arrow_types import FieldType
from logprobe.files.writers.result_types import RECORD_SUFFIX
from logprobe.files.writers.sparse_fields import Columns

_TEXT = pa.string()


@dataclass(frozen=True)
class InputColumns:
    """One input's columns: its own `schema`, or else what its values show."""

    schema: pa.Schema | None = None
    columns: Columns | None = None
    types: dict[str, FieldType] = field(default_factory=dict)
    rows: int = 0

    @classmethod
    def of(cls, source: Source, records: Records, result_field: str) -> "InputColumns":
        if records.format in ARROW_FORMATS:
            first = next(table_batches(source, records.format), None)
            return cls(None if first is None else first.schema)
        columns = Columns.of(records, result_field)
        scored, rows = set(map(name_key, records.scored)), 0
        types = {name: FieldType(name, name_key(name) in scored) for name in columns.dense}
        for record in records:
            rows += 1
            for name in record.fields.keys() & types.keys():
                types[name].add(record.fields[name])
        return cls(None, columns, types, rows)


@dataclass(frozen=True)
class Layout:
    schema: pa.Schema
    inferred: dict[str, pa.DataType | None]  # for inputs without types; None is text or JSON

    @classmethod
    def of(cls, inputs: list[InputColumns]) -> "Layout":
        inferred = _inferred([given for given in inputs if given.rows])
        schemas = [given.schema for given in inputs if given.schema is not None]
        if not schemas or any(given.rows for given in inputs):
            inferred = inferred or {"text": None}  # a batch without columns has no length
            schemas.insert(0, pa.schema({n: kind or _TEXT for n, kind in inferred.items()}))
        common = _common(schemas)
        return cls(common.with_metadata(_metadata(common, schemas)), inferred)


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Returns the batch in the columns of a layout that was made for it, among others."""
    if batch.schema.equals(schema):
        return batch

    def column(wanted: pa.Field) -> pa.Array:
        if wanted.name not in batch.schema.names:
            return pa.nulls(batch.num_rows, wanted.type)
        array, given = batch[wanted.name], batch.schema.field(wanted.name)
        if wanted.type == _TEXT != given.type:
            return pa.array(map(cell_text, values_of(array, given)), _TEXT)
        return array.cast(wanted.type)

    return pa.record_batch(list(map(column, schema)), schema)


def _inferred(inputs: list[InputColumns]) -> dict[str, pa.DataType | None]:
    merged: dict[str, FieldType] = {}
    for given in inputs:
        for name, seen in given.types.items():
            merged.setdefault(name, seen.empty()).merge(seen)
    rows = sum(given.rows for given in inputs)
    others = (given.columns.others for given in inputs if given.columns)
    kinds = {name: seen.arrow_type(rows) for name, seen in merged.items()}
    return kinds | dict.fromkeys(filter(None, others))


def _common(schemas: list[pa.Schema]) -> pa.Schema:
    if all(schema.equals(schemas[0]) for schema in schemas):
        return schemas[0]
    fields: dict[str, list[pa.Field]] = {}
    for schema in schemas:
        for given in schema:
            fields.setdefault(given.name, []).append(given.with_nullable(True))
    return pa.schema(map(_widest, fields.values()))


def _metadata(common: pa.Schema, schemas: list[pa.Schema]) -> dict[bytes, bytes]:
    """Returns the first input's metadata, without a record of a run that another contradicts."""
    return {
        key: value
        for key, value in (common.metadata or {}).items()
        if not key.endswith(RECORD_SUFFIX)
        or all((schema.metadata or {}).get(key, value) == value for schema in schemas)
    }


def _widest(fields: Iterable[pa.Field]) -> pa.Field:
    """Returns the field that holds the values of all these, which is text if no other does."""
    schemas = [pa.schema([given]) for given in fields]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowException:
        return pa.field(schemas[0].names[0], _TEXT)
