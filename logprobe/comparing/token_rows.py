"""Writes a comparison's row for each token and model."""

import csv
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson
from more_itertools import chunked

from logprobe.comparing.passes import Measured
from logprobe.errors import LogprobeError
from logprobe.files.readers.formulas import escape_formula

Row = tuple[Any, ...]

_COLUMNS = {  # with their types in Arrow
    "model": "string",
    **dict.fromkeys(("line", "message", "position", "id"), "int64"),
    "token": "string",
    **dict.fromkeys(("kl", "base_logprob", "logprob"), "float64"),
    **dict.fromkeys(("base_top_id", "top_id"), "int64"),
}
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = ("", ".jsonl", ".ndjson", *_DELIMITERS, ".parquet")
_ROWS_PER_GROUP = 16_384


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise LogprobeError("End the name of `output` in .jsonl, .csv, .tsv or .parquet.")


def token_rows(model: str, measured: Iterable[Measured], names: Mapping[int, str]) -> Iterator[Row]:
    """Yields the values of `_COLUMNS` for each token. `names` spell the ids."""
    for batch in measured:
        columns = batch.kl, batch.base_logprobs, batch.logprobs, batch.base_top_ids, batch.top_ids
        for window, rows in batch.by_window():
            parts = window.ids[window.start :], *(column[rows] for column in columns)
            values = zip(*(part.tolist() for part in parts), strict=True)
            for position, (token, *numbers) in enumerate(values, window.position):
                yield model, window.line, window.message, position, token, names[token], *numbers


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    if (suffix := path.suffix.lower()) == ".parquet":
        _write_parquet(path, rows)
    elif suffix in _DELIMITERS:
        with path.open("w", encoding="utf-8", newline="") as text:
            writer = csv.writer(text, delimiter=_DELIMITERS[suffix])
            writer.writerow(_COLUMNS)
            writer.writerows(map(_as_cells, rows))
    else:
        with path.open("wb") as file:
            file.writelines(orjson.dumps(_as_object(row)) + b"\n" for row in rows)


def _as_cells(row: Row) -> list[Any]:
    return [escape_formula(value) if isinstance(value, str) else value for value in row]


def _as_object(row: Row) -> dict[str, Any]:
    return dict(zip(_COLUMNS, row, strict=True))


def _write_parquet(path: Path, rows: Iterable[Row]) -> None:
    import pyarrow as pa  # slow to load
    import pyarrow.parquet as pq

    schema = pa.schema(_COLUMNS.items())
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for group in chunked(map(_as_object, rows), _ROWS_PER_GROUP):
            writer.write_table(pa.Table.from_pylist(group, schema))
