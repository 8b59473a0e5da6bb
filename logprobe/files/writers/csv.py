"""Writes rows and their results as CSV, in which by default no cell is a spreadsheet's formula."""

import codecs
import csv
import math
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import orjson

from logprobe.aliases import Json
from logprobe.files.items.long_cells import repeated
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
    form: str,
    guards: bool,
) -> int:
    """Writes the table, and returns how many of its cells were guarded."""
    columns, cells = Columns.of(records, added.field), _Cells(guards)
    keys = added.row_keys if added.rows else _keys(results())
    writer = csv.writer(codecs.getwriter("utf-8")(file), delimiter="," if form == "csv" else "\t")
    header = [*columns.names, *(f"{added.field}.{key}" for key in keys), *added.names[1:]]
    writer.writerow(cells.texts(header))
    for record, result in zip(records, results(), strict=True):
        fields, (first, *later) = columns.project(record.fields), added.split(result)
        _, *lifted = added.cells(result).values()
        values = [*map(fields.get, columns.names), *map(_flat(first).get, keys), *lifted]
        writer.writerow(cells.texts(values))
        if later:
            again = cells.texts(map(repeated(fields).get, columns.names), times=len(later))
            writer.writerows(again + cells.texts(map(row.get, keys)) for row in later)
    return cells.guarded


def _keys(results: Iterator[Json]) -> list[str]:
    found = {name: None for result in results for name in _flat(result)}
    return [*(name for name in found if name not in _ERROR_COLUMNS), *_ERROR_COLUMNS]


def _flat(result: Json) -> Json:
    """Returns the result with columns for each choice or side of a pair. Other lists are JSON."""
    flat = {name: value for name, value in result.items() if name not in ("choices", *_SIDES)}
    if flat.get("correct") is not None:
        flat["correct"] = str(flat["correct"]).upper()  # R reads `true` as a text
    for side in _SIDES:
        flat |= {f"{side}.{name}": value for name, value in result.get(side, {}).items()}
    for index, choice in enumerate(result.get("choices", ())):
        flat |= {f"choices.{index}.{name}": value for name, value in choice.items()}
    return flat


class _Cells:
    """Formats cells, and counts those that it guards."""

    def __init__(self, guards: bool) -> None:
        self._guards, self.guarded = guards, 0

    def texts(self, values: Iterable[object], times: int = 1) -> list[str]:
        """Returns the texts of cells that will be written so many `times`."""
        return ["" if value is None else self._text(value, times) for value in values]

    def _text(self, value: object, times: int) -> str:
        if type(value) is int:
            return str(value)
        if type(value) is float and math.isfinite(value):
            return orjson.dumps(value).decode()
        is_infinite = isinstance(value, float) and math.isinf(value)  # for which JSON has only null
        text = str(value) if is_infinite else cell_text(value) or ""
        escaped = escape_formula(text) if self._guards else text
        self.guarded += times * (escaped != text)
        return escaped
