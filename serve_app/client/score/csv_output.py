"""Rows and their results as a CSV file, in which no cell is a spreadsheet's formula."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import IO

from serve_app.client.connection import Json
from serve_app.client.score.formats import Records
from serve_app.client.score.records import spell

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_OF_A_BAD_ROW = ("error", "line")


def write_csv(
    records: Records, result_field: str, results: Callable[[], Iterator[Json]], file: IO[bytes]
) -> None:
    own = list({name: None for record in records for name in record.fields})
    found = {name: None for result in results() for name in _flat(result)}
    added = [*(name for name in found if name not in _OF_A_BAD_ROW), *_OF_A_BAD_ROW]
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    try:
        writer = csv.writer(text)
        writer.writerow(map(_cell, [*own, *(f"{result_field}.{name}" for name in added)]))
        for record, result in zip(records, results(), strict=True):
            values = [*map(record.fields.get, own), *map(_flat(result).get, added)]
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
    text = spell(value) or ""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
