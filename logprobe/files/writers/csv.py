"""Rows and their results as a CSV file, in which no cell is a spreadsheet's formula."""

import codecs
import csv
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
    columns = Columns.of(records, result_field)
    found = {name: None for result in results() for name in _flat(result)}
    added = [*(name for name in found if name not in _OF_A_BAD_ROW), *_OF_A_BAD_ROW]
    writer = csv.writer(codecs.getwriter("utf-8")(file), delimiter=delimiter)
    writer.writerow(map(_cell, [*columns.names, *(f"{result_field}.{name}" for name in added)]))
    for record, result in zip(records, results(), strict=True):
        fields = map(columns.gathered(record.fields).get, columns.names)
        writer.writerow(map(_cell, [*fields, *map(_flat(result).get, added)]))


def _flat(result: Json) -> Json:
    """Choices get columns of their own. Other lists stay whole, as JSON."""
    flat = {name: value for name, value in result.items() if name != "choices"}
    for place, choice in enumerate(result.get("choices", ())):
        flat |= {f"choices.{place}.{name}": value for name, value in choice.items()}
    return flat


def _cell(value: object) -> str:
    is_infinite = isinstance(value, float) and math.isinf(value)  # for which JSON has only null
    return guarded(str(value) if is_infinite else spell(value) or "")
