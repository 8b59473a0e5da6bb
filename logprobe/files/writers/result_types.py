"""The Arrow types of results. They follow from the flags, so all outputs of a run share them."""

from collections.abc import Sequence

import pyarrow as pa

from logprobe.aliases import Json
from logprobe.files.items.results import ResultColumns

Fields = dict[str, pa.DataType]

_TEXT, _FLOAT, _INTEGER = pa.string(), pa.float64(), pa.int64()
_SUM = {"log_likelihood": _FLOAT, "token_count": _INTEGER}
_MEASURES = _SUM | {"perplexity": _FLOAT, "bits_per_byte": _FLOAT}
_ALTERNATIVE = {"token": _TEXT, "id": _INTEGER, "logprob": _FLOAT}
_TOKEN = _ALTERNATIVE | {"text_offset": _INTEGER, "bytes": pa.list_(_INTEGER)}
_WORD = {"text": _TEXT, "offset": _INTEGER, "token_count": _INTEGER}
_WORD |= {"logprob": _FLOAT, "corrected_logprob": _FLOAT}
_CHOICE = {"text": _TEXT, "logprob": _FLOAT, "absolute_prob": _FLOAT, "relative_prob": _FLOAT}
_ARRAYS = {
    "ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "top_ids": pa.list_(pa.list_(pa.int32())),
    "top_logprobs": pa.list_(pa.list_(pa.float32())),
}


def added_fields(columns: ResultColumns) -> list[pa.Field]:
    result = pa.struct(_scored(columns) | {"error": _TEXT, "line": _INTEGER})
    return [pa.field(name, result if name == columns.field else _FLOAT) for name in columns.names]


def with_results(
    batch: pa.RecordBatch, results: Sequence[Json], columns: ResultColumns
) -> pa.RecordBatch:
    cells = list(map(columns.cells, results))
    for field in added_fields(columns):
        batch = batch.append_column(field, pa.array([row[field.name] for row in cells], field.type))
    return batch


def _scored(columns: ResultColumns) -> Fields:
    if columns.kind == "pair":
        return {
            "prompt_token_count": _INTEGER,
            "chosen": pa.struct(_SUM),
            "rejected": pa.struct(_SUM),
        }
    if columns.kind == "choices":
        return _answer(columns)
    token = _TOKEN | ({"top_logprobs": _objects(_ALTERNATIVE)} if columns.top_k else {})
    if columns.kind == "chat":
        fields = _MEASURES | {"turns": _objects({"message": _INTEGER} | _MEASURES)}
        token["message"] = _INTEGER
    else:
        fields = _MEASURES | {"start_token": _TEXT}
    if columns.tokens:
        fields["tokens"] = _objects(token)
    if columns.words:
        fields["words"] = _objects(_WORD)
    return fields | (_ARRAYS if columns.top_k else {})


def _answer(columns: ResultColumns) -> Fields:
    fields = {
        "label": _TEXT,
        "confidence": _FLOAT,
        "best_text": _TEXT,
        "best_index": _INTEGER,
        "total_prob": _FLOAT,
        "prompt_tail": _TEXT,
        "warnings": pa.list_(_TEXT),
        "choices": _objects(_CHOICE | ({"tokens": _objects(_TOKEN)} if columns.tokens else {})),
    }
    if columns.names_start:
        fields["start_token"] = _TEXT
    return fields | ({"correct": pa.bool_()} if columns.has_labels else {})


def _objects(fields: Fields) -> pa.DataType:
    return pa.list_(pa.struct(fields))
