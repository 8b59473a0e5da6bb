"""Tells a cell of several lines from rows that stray quotes have joined.

Both are valid CSV: one text may begin with a literal quote, and a later one end with one. So
what counts is how much the lines between them look like rows.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from statistics import median_low

from logprobe.errors import LogprobeError
from logprobe.files.readers.source import Line

# A row's lines, and its cells unless its quotes are broken.
RawRow = tuple[list[Line], list[str] | None]

_HINT = "Give --quotes none if quotes belong to the texts, or --quotes csv if they enclose cells."
_NUMBER = re.compile(r"\s*[+-]?\d+(\.\d+)?\s*")


class _LooksLike(IntEnum):
    PROSE = 0
    EITHER = 1
    ROW = 2


@dataclass(frozen=True)
class QuoteCheck:
    name: str
    delimiter: str
    spaced: bool
    width: int  # up to the last column with a name

    def checked(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        """Yields the rows unchanged. Raises at joined lines that look like rows, and at the end for
        those that may be rows or prose, unless the table has shown that it uses CSV's quoting."""
        doubtful: list[Line] = []
        has_csv_quoting = False
        for lines, cells in rows:
            if cells is not None:
                looks_like = self._classify(lines, cells) if len(lines) > 1 else _LooksLike.PROSE
                if looks_like is _LooksLike.ROW:
                    raise self._joined_rows_error(lines)
                if looks_like is _LooksLike.EITHER:
                    doubtful = doubtful or lines
                has_csv_quoting = has_csv_quoting or self._shows_csv_quoting(lines, cells)
            yield lines, cells
        if doubtful and not has_csv_quoting:
            raise self._joined_rows_error(doubtful)

    def _classify(self, lines: list[Line], cells: list[str]) -> _LooksLike:
        is_in_a_cell = any(self.delimiter in cell and "\n" in cell for cell in cells)
        if self.width > 1 and not is_in_a_cell:
            return _LooksLike.PROSE
        if self.delimiter == "\t":
            # Prose has no tabs, and rows may leave out empty last cells, so any two lines count.
            rows = sum(self.width == 1 or "\t" in line for _, line in lines)
            return _LooksLike.ROW if rows > 1 else _LooksLike.PROSE
        if self.width == 1:
            return _LooksLike.EITHER
        numbered = [end for end in (0, -1) if _NUMBER.fullmatch(cells[end])]
        return median_low(self._classify_line(line, numbered) for _, line in lines if line.strip())

    def _classify_line(self, line: str, numbered: list[int]) -> _LooksLike:
        """Classifies one line. A row has enough delimiters, with no space after them as in prose,
        and a number at each end where the joined row has one."""
        parts = line.split(self.delimiter)
        if len(parts) < self.width:
            return _LooksLike.PROSE
        if numbered and all(_NUMBER.fullmatch(parts[end]) for end in numbered):
            return _LooksLike.ROW
        bare = sum(self.spaced or not part[:1].isspace() for part in parts[1:])
        if bare >= self.width - 1:
            return _LooksLike.EITHER if numbered else _LooksLike.ROW
        return _LooksLike.PROSE if numbered else _LooksLike.EITHER

    def _shows_csv_quoting(self, lines: list[Line], cells: list[str]) -> bool:
        """Whether a quote in a cell is doubled, or a one-line cell is quoted for its delimiter."""
        written = "".join(line for _, line in lines)
        if any('"' in cell and '"{}"'.format(cell.replace('"', '""')) in written for cell in cells):
            return True
        return self.width > 1 and any(self.delimiter in c and "\n" not in c for c in cells)

    def _joined_rows_error(self, lines: list[Line]) -> LogprobeError:
        first, last = lines[0][0], lines[-1][0]
        return LogprobeError(
            f"{self.name}, line {first}: a quote makes one cell of lines {first} to {last}, which "
            f"may be rows of their own. {_HINT}"
        )


def check_tsv_quotes(name: str, rows: Iterator[RawRow], notes: list[str]) -> Iterator[RawRow]:
    """Yields the rows unchanged. Many TSV files have no quoting, so it raises if one row has a
    literal quote and another would lose the quotes around its text."""
    literal = enclosing = 0  # the first line with each
    for lines, cells in rows:
        number, line = lines[0]
        if cells is None and not any("--quotes" in note for note in notes):
            where = f"{name}, line {number}"
            notes.append(f"Warning: {where}: if quotes belong to the texts, give --quotes none.")
        if cells is None:
            literal = literal or number
        elif len(written := line.split("\t")) == len(cells) and len(lines) == 1:
            for cell, raw in zip(cells, written, strict=True):
                if raw.rstrip("\n").lstrip(" ") != cell.lstrip(" "):
                    enclosing = enclosing or number
                elif '"' in cell:
                    literal = literal or number
        yield lines, cells
    if literal and enclosing:
        raise LogprobeError(
            f"{name}: quotes enclose a cell in line {enclosing}, but seem to belong to a text in "
            f"line {literal}. {_HINT}"
        )
