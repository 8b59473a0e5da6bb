"""The Arrow types of results. They follow from the flags, so all outputs of a run share them."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from logprobe.aliases import Json
from logprobe.files.items.long_cells import is_long
from logprobe.files.items.results import ResultColumns
from logprobe.files.readers.arrow_values import values_of
from logprobe.files.readers.records import dump_json

Fields = dict[str, pa.DataType]

RECORD_SUFFIX = b".run"  # of a key in the metadata, after the name of the results

_TEXT, _FLOAT, _INTEGER = pa.string(), pa.float64(), pa.int64()
_SUM = {"log_likelihood": _FLOAT, "token_count": _INTEGER}
_MEASURES = _SUM | {"perplexity": _FLOAT, "bits_per_byte": _FLOAT}
_ALTERNATIVE = {"token": _TEXT, "id": _INTEGER, "logprob": _FLOAT}
_TOKEN = _ALTERNATIVE | {"text_offset": _INTEGER, "bytes": pa.list_(_INTEGER)}
_VIEWS = {"entropy": _FLOAT, "variance": _FLOAT, "rank": _INTEGER}
_BEST = pa.list_(pa.struct(_ALTERNATIVE))
_MIN_K = {"min_k": _FLOAT, "min_k_plus_plus": _FLOAT}
_WORD = {
    "text": _TEXT,
    "offset": _INTEGER,
    "token_count": _INTEGER,
    "logprob": _FLOAT,
    "corrected_logprob": _FLOAT,
}
_ERROR = {"error": _TEXT, "line": _INTEGER}
_IN_ROWS = {
    **dict.fromkeys(("index", "id", "message"), _INTEGER),
    **{"surprisal_bits": _FLOAT, "top_logprobs": _BEST} | _WORD | _VIEWS | _ERROR,
}
_CHOICE = {"text": _TEXT, "logprob": _FLOAT, "absolute_prob": _FLOAT, "relative_prob": _FLOAT}
_ARRAYS = {
    "ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "top_ids": pa.list_(pa.list_(pa.int32())),
    "top_logprobs": pa.list_(pa.list_(pa.float32())),
}


def output_schema(given: pa.Schema, columns: ResultColumns, run_record: Json) -> pa.Schema:
    """Returns the input's columns and those of the results, with the record of what was run."""
    fields = [field.with_nullable(True) for field in given] if columns.rows else list(given)
    record = {columns.field.encode() + RECORD_SUFFIX: dump_json(run_record)}
    return pa.schema([*fields, *added_fields(columns)], (given.metadata or {}) | record)


def added_fields(columns: ResultColumns) -> list[pa.Field]:
    if columns.rows:
        return [pa.field(f"{columns.field}.{key}", _IN_ROWS[key]) for key in columns.row_keys]
    result = pa.struct(_scored(columns) | _ERROR)
    return [pa.field(name, result if name == columns.field else _FLOAT) for name in columns.names]


def with_results(
    batch: pa.RecordBatch, results: Sequence[Json], columns: ResultColumns, schema: pa.Schema
) -> pa.RecordBatch:
    """Returns the batch's rows, or those of its words or tokens, in the output's `schema`."""
    if columns.rows:
        split = list(map(columns.split, results))
        given, keys = _repeated(batch, list(map(len, split))), columns.row_keys
        cells = list(chain.from_iterable(split))
    else:
        given, keys, cells = batch.columns, columns.names, list(map(columns.cells, results))
    typed = zip(keys, schema.types[len(given) :], strict=True)
    added = [pa.array([row.get(key) for row in cells], kind) for key, kind in typed]
    return pa.record_batch([*given, *added], schema)


def _repeated(batch: pa.RecordBatch, counts: list[int]) -> list[pa.Array]:
    """Returns the columns, with each row so many times. A long cell is null after the first."""
    rows = np.repeat(np.arange(len(counts)), counts)
    is_later = np.diff(rows, prepend=-1) == 0

    def column(array: pa.Array, field: pa.Field) -> pa.Array:
        are_long = np.array(list(map(is_long, values_of(array, field))), bool)
        places = pa.array(rows, mask=is_later & are_long[rows])
        try:
            return array.take(places)
        except pa.ArrowNotImplementedError:  # for views of texts, which Polars writes
            null = pa.nulls(1, array.type)
            cells = (null if at is None else array.slice(at, 1) for at in places.to_pylist())
            return pa.concat_arrays(cells)

    return list(map(column, batch.columns, batch.schema))


def _scored(columns: ResultColumns) -> Fields:
    if columns.kind == "pair":
        return {
            "prompt_token_count": _INTEGER,
            "chosen": pa.struct(_SUM),
            "rejected": pa.struct(_SUM),
        }
    if columns.kind == "choices":
        return _answer(columns)
    token = _TOKEN | {name: _VIEWS[name] for name in columns.views}
    if columns.top_k:
        token["top_logprobs"] = _BEST
    fields = _MEASURES | (_MIN_K if columns.min_k else {})
    if columns.kind == "chat":
        fields["turns"] = _objects({"message": _INTEGER} | _MEASURES)
        token["message"] = _INTEGER
    else:
        fields["start_token"] = _TEXT
    if columns.tokens:
        fields["tokens"] = _objects(token)
    if columns.words:
        fields["words"] = _objects(_WORD)
    return fields | (_ARRAYS if columns.top_k else {})


def _answer(columns: ResultColumns) -> Fields:
    numbers = ["confidence", "total_prob", *columns.shares, *["expected"] * columns.has_values]
    details = {"tokens": _objects(_TOKEN)} if columns.tokens else {}
    if columns.has_wordings:
        details = {"wordings": _objects({"text": _TEXT, "logprob": _FLOAT} | details)}
    fields = {
        "label": _TEXT,
        **dict.fromkeys(numbers, _FLOAT),
        "best_text": _TEXT,
        "best_index": _INTEGER,
        "prompt_tail": _TEXT,
        "warnings": pa.list_(_TEXT),
        "choices": _objects(_CHOICE | details),
    }
    if columns.names_start:
        fields["start_token"] = _TEXT
    return fields | ({"correct": pa.bool_()} if columns.has_labels else {})


def _objects(fields: Fields) -> pa.DataType:
    return pa.list_(pa.struct(fields))
