"""The records of a CSV file, as people and spreadsheets save them."""

import csv
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from serve_app.client.score.errors import ScoreError
from serve_app.client.score.records import Record
from serve_app.client.score.source import Line, Source

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_LONGEST_CELL = 1 << 22  # also bounds what an unclosed quote reads into memory


def plain_name(name: str) -> str:
    return name.strip().casefold()


@dataclass(frozen=True)
class Table:
    source: Source
    header_line: int
    delimiter: str
    spaced: bool  # the header has a space after each delimiter, so the rows will too

    @classmethod
    def find(cls, source: Source, wanted: list[str], delimiter: str | None) -> "Table":
        """The header is the first line that names the `wanted` columns."""
        csv.field_size_limit(_LONGEST_CELL)
        delimiters = _DELIMITERS if delimiter is None else delimiter.replace(r"\t", "\t")
        if delimiter is not None and (len(delimiters) != 1 or delimiters in '"\r\n'):
            raise ScoreError(r"--delimiter must be one character, or \t for a tab.")
        lines = list(islice(source.lines(), _HEADER_WITHIN_LINES))
        names = set(map(plain_name, wanted))

        def cells_at(place: int, candidate: str) -> list[str]:
            # A column's name may hold a line break, so the header may run on.
            spaced = _is_spaced(lines[place][1], candidate)
            _, cells = next(_split(iter(lines[place:]), candidate, spaced))
            return [plain_name(cell) for cell in cells or [] if cell.strip()]

        matches = [
            (place, candidate, len(cells))
            for place in range(len(lines))
            for candidate in delimiters
            if names <= set(cells := cells_at(place, candidate))
        ]
        if matches:
            # A title may be just the column's name, above a header of several.
            following = next(
                (n for n in range(matches[0][0] + 1, len(lines)) if lines[n][1].strip()), 0
            )
            wider = [match for match in matches if match[0] == following and match[2] > 1]
            place, candidate, width = wider[0] if matches[0][2] == 1 and wider else matches[0]
            # Below a line as wide as itself, a match is more likely a row that holds the name.
            if width == 1 or all(
                len(cells_at(above, candidate)) != width for above in range(place)
            ):
                number, line = lines[place]
                return cls(source, number, candidate, _is_spaced(line, candidate))
        first = next((line.strip() for _, line in lines if line.strip()), "")
        raise ScoreError(
            f"{source.name} has no header with {' and '.join(map(repr, wanted))}; it begins "
            f"{first[:200]!r}. Name the text's column with --field."
        )

    def records(self) -> Iterator[Record]:
        lines = islice(self.source.lines(), self.header_line - 1, None)
        rows = _split(lines, self.delimiter, self.spaced)
        header = next(rows)[1] or []
        names = self._names(header)
        for number, cells in rows:
            if cells is None:
                yield Record(number, {}, "A quote is not closed, or one in a cell is not doubled.")
            # Joined files repeat the header, but a lone cell like it may well be a row.
            elif "".join(cells).strip() and (cells != header or len(header) == 1):
                yield self._record(number, cells, names)

    def _names(self, header: list[str]) -> list[str]:
        where = f"{self.source.name}, line {self.header_line}"
        if problem := self.source.check("".join(header)):
            raise ScoreError(f"{where}: {problem}")
        names = [name.strip() for name in header]
        used = [name or _unnamed(place) for place, name in enumerate(names)]
        if len(set(used)) < len(used):
            raise ScoreError(f"{where}: two columns have the same name.")
        return names

    def _record(self, number: int, cells: list[str], names: list[str]) -> Record:
        if problem := self.source.check("".join(cells)):
            return Record(number, {}, problem)
        if any(names[len(cells) :]) or any(cells[len(names) :]):
            problem = f"Has {len(cells)} cells, but the header has {len(names)}."
            if len(cells) > len(names):
                problem += f" A text with {self.delimiter!r} in it needs quotes."
            return Record(number, {}, problem)
        columns = enumerate(zip(names, cells, strict=False))
        return Record(number, {name or _unnamed(at): c for at, (name, c) in columns if name or c})


def _is_spaced(line: str, delimiter: str) -> bool:
    return line.count(f"{delimiter} ") == line.count(delimiter) > 0


def _unnamed(place: int) -> str:
    return f"column_{place + 1}"


def _split(
    lines: Iterator[Line], delimiter: str, spaced: bool
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line number and cells, or None for cells if its quotes are broken."""
    taken: list[Line] = []
    given_back: deque[Line] = deque()

    def feed() -> Iterator[str]:
        while line := given_back.popleft() if given_back else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        taken.clear()
        reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            cells = next(reader, None)
        except csv.Error:
            # An open quote swallows the lines after it, which may be good rows.
            given_back.extendleft(reversed(taken[1:]))
            cells = None
        if not taken:
            return
        yield taken[0][0], cells
