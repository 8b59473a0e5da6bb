"""Rows and their results as a CSV file, in which no cell is a spreadsheet's formula."""

import csv
import io
import math
from collections.abc import Callable, Iterator
from typing import IO

from logprobe.aliases import Json
from logprobe.files.readers.formats import Records
from logprobe.files.readers.formulas import guarded
from logprobe.files.readers.records import spell
from logprobe.files.writers.sparse_fields import Columns

_OF_A_BAD_ROW = ("error", "line")


def write_csv(
    records: Records,
    result_field: str,
    results: Callable[[], Iterator[Json]],
    file: IO[bytes],
    delimiter: str = ",",
) -> None:
    columns = Columns.of((record.fields for record in records), records.scored, result_field)
    own = columns.names
    found = {name: None for result in results() for name in _flat(result)}
    added = [*(name for name in found if name not in _OF_A_BAD_ROW), *_OF_A_BAD_ROW]
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    try:
        writer = csv.writer(text, delimiter=delimiter)
        writer.writerow(map(_cell, [*own, *(f"{result_field}.{name}" for name in added)]))
        for record, result in zip(records, results(), strict=True):
            values = [
                *map(columns.gathered(record.fields).get, own),
                *map(_flat(result).get, added),
            ]
            writer.writerow(map(_cell, values))
    finally:
        text.detach()  # the file is the caller's to close


def _flat(result: Json) -> Json:
    """Choices get columns of their own. Other lists stay whole, as JSON."""
    flat = {name: value for name, value in result.items() if name != "choices"}
    for place, choice in enumerate(result.get("choices", ())):
        flat |= {f"choices.{place}.{name}": value for name, value in choice.items()}
    return flat


def _cell(value: object) -> str:
    is_infinite = isinstance(value, float) and math.isinf(value)  # for which JSON has only null
    return guarded(str(value) if is_infinite else spell(value) or "")
