"""Writes rows and their results as JSON Lines."""

from collections.abc import Callable, Iterator
from typing import IO

from logprobe.aliases import Json
from logprobe.files.items.long_cells import repeated
from logprobe.files.items.results import ResultColumns
from logprobe.files.readers.formats import Records
from logprobe.files.readers.records import dump_json


def json_line(fields: Json, added: ResultColumns, result: Json) -> bytes:
    return dump_json(fields | added.cells(result)) + b"\n"


def write_json_lines(
    records: Records, added: ResultColumns, results: Callable[[], Iterator[Json]], file: IO[bytes]
) -> None:
    for record, result in zip(records, results(), strict=True):
        first, *later = added.split(result)
        file.write(json_line(record.fields, added, first))
        again = repeated(record.fields) if later else {}
        for row in later:
            file.write(json_line(again, added, row))
