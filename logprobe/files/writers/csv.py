"""Writes rows and their results as CSV, in which no cell is a spreadsheet's formula."""

import codecs
import csv
import math
from collections.abc import Callable, Iterator
from typing import IO

from logprobe.aliases import Json
from logprobe.files.items.results import ResultColumns
from logprobe.files.readers.formats import Records
from logprobe.files.readers.formulas import escape_formula
from logprobe.files.readers.records import cell_text
from logprobe.files.writers.sparse_fields import Columns

_ERROR_COLUMNS = ("error", "line")
_SIDES = ("chosen", "rejected")


def write_csv(
    records: Records,
    added: ResultColumns,
    results: Callable[[], Iterator[Json]],
    file: IO[bytes],
    form: str = "csv",
) -> None:
    columns = Columns.of(records, added.field)
    found = {name: None for result in results() for name in _flat(result)}
    keys = [*(name for name in found if name not in _ERROR_COLUMNS), *_ERROR_COLUMNS]
    writer = csv.writer(codecs.getwriter("utf-8")(file), delimiter="," if form == "csv" else "\t")
    writer.writerow(
        map(_cell, [*columns.names, *(f"{added.field}.{key}" for key in keys), *added.names[1:]])
    )
    for record, result in zip(records, results(), strict=True):
        fields = map(columns.project(record.fields).get, columns.names)
        _, *lifted = added.cells(result).values()
        writer.writerow(map(_cell, [*fields, *map(_flat(result).get, keys), *lifted]))


def _flat(result: Json) -> Json:
    """Returns the result with columns for each choice or side of a pair. Other lists are JSON."""
    flat = {name: value for name, value in result.items() if name not in ("choices", *_SIDES)}
    for side in _SIDES:
        flat |= {f"{side}.{name}": value for name, value in result.get(side, {}).items()}
    for index, choice in enumerate(result.get("choices", ())):
        flat |= {f"choices.{index}.{name}": value for name, value in choice.items()}
    return flat


def _cell(value: object) -> str:
    is_infinite = isinstance(value, float) and math.isinf(value)  # for which JSON has only null
    return escape_formula(str(value) if is_infinite else cell_text(value) or "")
