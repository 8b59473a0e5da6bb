"""The records of a CSV file, as people and spreadsheets save them."""

import csv
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

from logprobe.errors import LogprobeError
from logprobe.files.readers.formulas import has_results, unescape_formula
from logprobe.files.readers.quotes import QuoteCheck, RawRow, check_tsv_quotes
from logprobe.files.readers.records import Record
from logprobe.files.readers.run_records import is_unguarded
from logprobe.files.readers.source import Line, Source

_DELIMITERS, _TSV_DELIMITERS = ",;\t|", "\t,;|"
HEADER_WITHIN_LINES = 50
_MAX_CELL = 1 << 22  # also bounds what an unclosed quote reads into memory
_MAX_OUTPUT_CELL = (1 << 31) - 1  # a long text's tokens are one cell


def name_key(name: str) -> str:
    return name.strip().casefold()


@dataclass(frozen=True)
class Dialect:
    """A table's delimiter and quoting, or a workbook's sheet; None where no flag gives them."""

    delimiter: str | None = None
    quotes: str | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class Table:
    source: Source
    header_line: int
    delimiter: str
    spaced: bool  # the header has a space after each delimiter, so the rows will too
    width: int
    quotes: str | None
    is_logprobe_output: bool  # its line ends are exact
    is_guarded: bool  # its formulas are escaped
    notes: list[str]

    @classmethod
    def find(cls, source: Source, wanted: list[str], dialect: Dialect) -> "Table":
        """Finds the header, which is the first line that names the `wanted` columns."""
        csv.field_size_limit(_MAX_CELL)
        delimiter, quotes = dialect.delimiter, dialect.quotes
        # A header of one column shows no delimiter, so the first is taken.
        usual = _TSV_DELIMITERS if source.suffix == ".tsv" else _DELIMITERS
        delimiters = usual if delimiter is None else delimiter.replace(r"\t", "\t")
        if delimiter is not None and (len(delimiters) != 1 or delimiters in '"\r\n'):
            raise LogprobeError(r"--delimiter must be one character, or \t for a tab.")
        lines = list(islice(source.lines(), HEADER_WITHIN_LINES))
        names = set(map(name_key, wanted))

        def cells_at(index: int, candidate: str) -> list[str]:
            # A column's name may hold a line break, so the header may run on.
            spaced = _is_spaced(lines[index][1], candidate)
            _, cells = next(_split(iter(lines[index:]), candidate, spaced, quotes))
            found = [cell for cell in cells or [] if cell.strip()]
            return list(
                map(name_key, map(unescape_formula, found) if has_results(found) else found)
            )

        matches = [
            (index, candidate, len(cells))
            for index in range(len(lines))
            for candidate in delimiters
            if names <= set(cells := cells_at(index, candidate))
        ]
        if matches:
            # A title may be just the column's name, above a header of several.
            later = range(matches[0][0] + 1, len(lines))
            following = next((index for index in later if lines[index][1].strip()), 0)
            wider = [match for match in matches if match[0] == following and match[2] > 1]
            index, candidate, width = wider[0] if matches[0][2] == 1 and wider else matches[0]
            # Below a line as wide as itself, a match is more likely a row that holds the name.
            # A title above a single column is as wide too, so a blank line must set it apart.
            above = [cells_at(i, candidate) for i in range(index)]
            nearest = above if width > 1 else above[-1:]
            if all(len(cells) != width or cells[0].startswith("sep=") for cells in nearest):
                number, line = lines[index]
                spaced = _is_spaced(line, candidate)
                is_output = has_results(cells_at(index, candidate))
                notes = [f"Taking line {number} as the header."] if number > 1 else []
                origin = is_output, is_output and not is_unguarded(source.location)
                return cls(source, number, candidate, spaced, width, quotes, *origin, notes)
        hint = " Or, if the lines above the header are titles, delete them." if matches else ""
        first = next((line.strip() for _, line in lines if line.strip()), "")
        raise LogprobeError(
            f"{source.name} has no header with {' and '.join(map(repr, wanted))}; it begins "
            f"{first[:200]!r}. Name the text's column with --field, or give a --template.{hint}"
        )

    def records(self) -> Iterator[Record]:
        lines = self.source.raw_lines() if self.is_logprobe_output else self.source.lines()
        below = islice(lines, self.header_line - 1, None)
        csv.field_size_limit(_MAX_OUTPUT_CELL if self.is_logprobe_output else _MAX_CELL)
        rows = _split(below, self.delimiter, self.spaced, self.quotes)
        first = next(rows)
        header = first[1] or []
        if self.quotes is None and not self.is_logprobe_output:
            rows = islice(self._with_checked_quotes(chain([first], rows), header), 1, None)
        names = self._names(self._unescaped(header))
        # R quotes every name and text, and leaves bare the NA of a missing value.
        is_from_r = self.quotes != "none" and all(f'"{name}"' in first[0][0][1] for name in header)
        for row_lines, cells in rows:
            number = row_lines[0][0]
            if cells is None:
                yield Record(number, {}, "A quote is not closed, or one in a cell is not doubled.")
            # Joined files repeat the header, but a lone cell like it may well be a row.
            elif "".join(cells).strip() and (cells != header or len(header) == 1):
                record = self._record(number, self._unescaped(cells), names)
                has_missing = is_from_r and not any('"NA"' in line for _, line in row_lines)
                yield _with_missing(record) if has_missing and "NA" in cells else record

    def _with_checked_quotes(self, rows: Iterator[RawRow], header: list[str]) -> Iterator[RawRow]:
        width = max((i for i, name in enumerate(header, 1) if name.strip()), default=1)
        rows = QuoteCheck(self.source.name, self.delimiter, self.spaced, width).checked(rows)
        is_tsv = self.delimiter == "\t"
        return check_tsv_quotes(self.source.name, rows, self.notes) if is_tsv else rows

    def _unescaped(self, cells: list[str]) -> list[str]:
        return list(map(unescape_formula, cells)) if self.is_guarded else cells

    def _names(self, header: list[str]) -> list[str]:
        where = f"{self.source.name}, line {self.header_line}"
        if problem := self.source.check("".join(header)):
            raise LogprobeError(f"{where}: {problem}")
        return column_names(header, where)

    def _record(self, number: int, cells: list[str], names: list[str]) -> Record:
        if problem := self.source.check("".join(cells)):
            return Record(number, {}, problem)
        if any(names[len(cells) :]) or any(cells[len(names) :]):
            problem = f"Has {len(cells)} cells, but the header has {len(names)}."
            if len(cells) > len(names):
                problem += f" A text with {self.delimiter!r} in it needs quotes."
            return Record(number, {}, problem)
        columns = enumerate(zip(names, cells, strict=False))
        return Record(number, {name or unnamed(i): c for i, (name, c) in columns if name or c})


def _with_missing(record: Record) -> Record:
    scored = {name: None if cell == "NA" else cell for name, cell in record.fields.items()}
    return replace(record, restored=scored)


def _is_spaced(line: str, delimiter: str) -> bool:
    return line.count(f"{delimiter} ") == line.count(delimiter) > 0


def column_names(header: list[str], where: str) -> list[str]:
    names = [name.strip() for name in header]
    used = [name or unnamed(index) for index, name in enumerate(names)]
    if len(set(used)) < len(used):
        raise LogprobeError(f"{where}: two columns have the same name.")
    return names


def unnamed(index: int) -> str:
    return f"column_{index + 1}"


def _split(
    lines: Iterator[Line], delimiter: str, spaced: bool, quotes: str | None
) -> Iterator[RawRow]:
    """Yields each row's lines and cells, with None for the cells if its quotes are broken."""
    quote = None if quotes == "none" else '"'
    row_lines: list[Line] = []
    pushed_back: deque[Line] = deque()

    def feed() -> Iterator[str]:
        while line := pushed_back.popleft() if pushed_back else next(lines, None):
            row_lines.append(line)
            yield line[1]

    while True:
        row_lines.clear()
        reader = csv.reader(
            feed(), delimiter=delimiter, quotechar=quote, skipinitialspace=spaced, strict=True
        )
        try:
            cells = next(reader, None)
        except csv.Error:
            # An open quote swallows the lines after it, which may be good rows.
            pushed_back.extendleft(reversed(row_lines[1:]))
            cells = None
        if not row_lines:
            return
        yield row_lines.copy(), cells
