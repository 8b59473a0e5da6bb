"""The records of one sheet of an Excel workbook."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date, time, timedelta
from itertools import count, islice
from operator import itemgetter
from typing import Any

import openpyxl
from more_itertools import map_reduce
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.utils.escape import unescape

from logprobe.errors import InputError, LogprobeError
from logprobe.files.readers.records import Number, Record
from logprobe.files.readers.source import Source, is_unicode
from logprobe.files.readers.tables import HEADER_WITHIN_LINES, column_names, name_key, unnamed

_SHOWN_AS_STORED = ("General", "@")
_MERGED, _BLOCK = re.compile(rb"""mergeCell ref=["']([A-Z]+\d+:[A-Z]+\d+)["']"""), 1 << 20
_LINE_END = re.compile(r"\r\n?")
# What openpyxl lets through from a damaged archive, or from XML that is no workbook's.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, SyntaxError),
    *(LookupError, ValueError, TypeError),
)


@dataclass(frozen=True)
class Sheet:
    source: Source
    title: str
    header_row: int
    header: list[str]

    @classmethod
    def find(cls, source: Source, wanted: list[str], named: str | None) -> "Sheet":
        """Finds the `named` sheet, or else the only visible one that has the `wanted` columns."""
        with _open(source, values=True) as book:
            titles = ", ".join(repr(sheet.title) for sheet in book.worksheets)
            sheets = [
                sheet
                for sheet in book.worksheets
                if (sheet.sheet_state == "visible" if named is None else sheet.title == named)
            ]
            if not sheets:
                raise LogprobeError(f"{source.name} has the sheets {titles}; see --sheet.")
            found = [
                cls(source, sheet.title, *header)
                for sheet in sheets
                if (header := _header(sheet, wanted))
            ]
        if not found:
            raise LogprobeError(
                f"{source.name} has no header with {' and '.join(map(repr, wanted))}. Name the "
                "text's column with --field, or give a --template. Or, if rows above the header "
                "are titles, delete them."
            )
        if len(found) > 1:
            both = " and ".join(repr(sheet.title) for sheet in found)
            raise LogprobeError(f"{source.name} has rows in {both}; name one with --sheet.")
        return found[0]

    @property
    def notes(self) -> list[str]:
        return [f"Taking row {self.header_row} of the sheet {self.title!r} as the header."]

    def records(self) -> Iterator[Record]:
        """Yields the records, each with its row number as its line."""
        names = column_names(self.header, f"{self.source.name}, row {self.header_row}")
        # openpyxl gives either a formula or its saved value, and a missing value looks empty.
        with _open(self.source, values=True) as book, _open(self.source, values=False) as typed:
            rows = zip(_rows(book[self.title]), _rows(typed[self.title]), strict=True)
            numbered = zip(count(1), rows, _covered_columns(book[self.title], len(names)))
            for number, (cells, formulas), covered in islice(numbered, self.header_row, None):
                texts = _texts(cells)
                is_repeated_header = len(names) > 1 and texts == self.header
                if not is_repeated_header and (texts or any(f.data_type == "f" for f in formulas)):
                    yield _record(number, names, cells, formulas, covered)


@contextmanager
def _open(source: Source, values: bool) -> Iterator[Any]:
    try:
        with source.binary() as data:
            with warnings.catch_warnings(action="ignore"):  # of styles that it would not save
                book = openpyxl.load_workbook(data, read_only=True, data_only=values)
            with closing(book):
                yield book
    except _DAMAGE as error:
        problem = f"{source.name} cannot be read as an .xlsx workbook: {error}"
        raise LogprobeError(f"{problem}. Save it as .xlsx or CSV.") from error


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state too few rows, and the rest would be left out
    yield from sheet.iter_rows()


def _covered_columns(sheet: Any, width: int) -> Iterator[set[int]]:
    """Yields for each row the columns whose cells are merged into another, and so look empty.
    openpyxl finds them only by holding the whole sheet."""
    found, tail = set(), b""
    with sheet._get_source() as xml:
        while block := xml.read(_BLOCK):
            found.update(_MERGED.findall(tail + block))
            tail = block[-64:]
    by_top = map_reduce((range_boundaries(ref.decode()) for ref in found), itemgetter(1))
    spanning: list[tuple[int, int, int, int]] = []
    for row in count(1):
        spanning = [bounds for bounds in spanning if bounds[3] >= row] + by_top.get(row, [])
        yield {
            index
            for left, top, right, _ in spanning
            for index in range(left - (row != top), min(right, width))
        }


def _texts(cells: Any) -> list[str]:
    """Returns a row's cells as texts, without the empty ones at its end."""
    texts = ["" if cell.value is None else str(cell.value).strip() for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _header(sheet: Any, wanted: list[str]) -> tuple[int, list[str]] | None:
    """Returns the header's row number and names, by the rules for a CSV file."""
    rows = list(map(_texts, islice(_rows(sheet), HEADER_WITHIN_LINES)))
    widths, names = [sum(map(bool, row)) for row in rows], set(map(name_key, wanted))
    matches = [index for index, row in enumerate(rows) if names <= set(map(name_key, row))]
    if not matches:
        return None
    index = matches[0]
    following = next((later for later in range(index + 1, len(rows)) if widths[later]), 0)
    if widths[index] == 1 and following in matches and widths[following] > 1:
        index = following  # the first was a title
    above = widths[:index] if widths[index] > 1 else widths[:index][-1:]
    return None if widths[index] in above else (index + 1, rows[index])


def _record(number: int, names: list[str], cells: Any, formulas: Any, covered: set[int]) -> Record:
    fields: dict[str, Any] = dict.fromkeys(filter(None, names))
    scored: dict[str, Any] = dict.fromkeys(fields, "")  # as in CSV
    for index, (cell, formula) in enumerate(zip(cells, formulas, strict=True)):
        name = (names[index] if index < len(names) else "") or unnamed(index)
        if cell.value is not None:
            fields[name] = scored[name] = _value(cell.value)
        if problem := _problem(cell, formula):
            scored[name] = InputError(f"The cell {get_column_letter(index + 1)}{number} {problem}.")
    for index in covered:
        where = f"{get_column_letter(index + 1)}{number}"
        scored[names[index] or unnamed(index)] = InputError(
            f"The cell {where} is merged; split it."
        )
    if not all(is_unicode(value) for value in fields.values() if isinstance(value, str)):
        return Record(number, {}, "A cell has a lone surrogate.")
    return Record(number, fields, restored=scored)


def _value(value: object) -> object:
    if isinstance(value, str):
        return _LINE_END.sub("\n", unescape(value))
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bool):
        return value
    # Excel shows 15 digits, and so 0.3 for the sum of 0.1 and 0.2.
    if isinstance(value, float):
        return Number(f"{value:.15g}")
    return Number(str(value)) if isinstance(value, int) else str(value)


def _problem(cell: Any, formula: Any) -> str | None:
    """Returns why a cell has no text that could be scored, or None."""
    if cell.value is None:
        is_unsaved = formula.data_type == "f" and cell.data_type != "str"  # which is "", saved
        return "is a formula with no saved value; save the file in Excel" if is_unsaved else None
    if cell.data_type == "e":
        return f"holds the error {cell.value}"
    if isinstance(cell.value, date | time | timedelta):
        return "is a date or a time, whose typed text is lost; format it as text"
    is_plain = cell.number_format in _SHOWN_AS_STORED or (
        cell.number_format == "0" and isinstance(cell.value, int)
    )
    if cell.data_type == "n" and not is_plain:
        return f"holds {cell.value} and shows it as {cell.number_format!r}; format it as text"
    return None
