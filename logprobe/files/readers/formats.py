"""Chooses an input's format, and opens its records in that format."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from logprobe.errors import LogprobeError
from logprobe.files.readers.json_arrays import array_records
from logprobe.files.readers.records import Record, document_records, json_records, text_records
from logprobe.files.readers.source import Source
from logprobe.files.readers.tables import Dialect, Table, name_key

CHAT_FIELDS = ("tools", "chat_template_kwargs")  # optional fields, scored with a conversation

FORMATS = ("txt", "jsonl", "json", "csv", "parquet", "arrow", "xlsx", "document")
ARROW_FORMATS = ("parquet", "arrow")  # whose columns have types
BY_SUFFIX = {
    ".txt": "txt",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
}
_KINDS = {"parquet": "a Parquet file", "arrow": "an Arrow file", "xlsx": "a workbook"}
_ARRAY = re.compile(r"\[\s*(\{\s*\"|\]\s*$)|\[[^\S\n]*\n")
_OBJECT = re.compile(r"\{[^\S\n]*(\"|\n|$)")


@dataclass(frozen=True)
class Records:
    """An input's records. They can be iterated more than once, one pass at a time."""

    format: str
    read: Callable[[], Iterator[Record]]
    scored: list[str]  # the fields that results may depend on
    notes: list[str] = field(default_factory=list)  # what was assumed; complete after one pass

    def __iter__(self) -> Iterator[Record]:
        return self.read()


def open_records(
    source: Source,
    named: str | None,
    wanted: list[str],
    dialect: Dialect,
    has_template: bool,
    names_field: bool,
    optional: Sequence[str] = (),
) -> Records:
    """Returns the records in the `named` format, or in the one that the file and flags suggest."""
    scored = [*wanted, *optional, *CHAT_FIELDS]
    known = named or source.binary_format or BY_SUFFIX.get(source.suffix)
    if source.binary_format not in (None, known):
        raise LogprobeError(f"{source.name} is {_KINDS[source.binary_format]}, not {known}.")
    if known in ARROW_FORMATS:
        from logprobe.files.readers.arrow_tables import table_records  # pyarrow is slow to load

        return Records(known, partial(table_records, source, known, scored), scored)
    if known == "xlsx":
        from logprobe.files.readers.workbooks import Sheet  # so is openpyxl

        sheet = Sheet.find(source, wanted, dialect.sheet)
        return Records(known, sheet.records, scored, sheet.notes)
    if not source.is_text():
        raise LogprobeError(
            f"{source.name} is not text in {source.encoding}: it is full of control characters. "
            "If it has another encoding, name that, as in --encoding utf-16-le or utf-16-be."
        )
    head = source.head()
    is_array = _ARRAY.match(head) or (source.suffix == ".json" and head.startswith("["))
    if known == "json" or (known in (None, "jsonl") and is_array):
        return Records("json", partial(array_records, source), scored)
    if known == "jsonl" or (known is None and _OBJECT.match(head)):
        return Records("jsonl", partial(json_records, source), scored)
    is_only_text = set(map(name_key, wanted)) == {"text"}
    if known == "csv" or (known is None and not is_only_text):
        table = Table.find(source, wanted, dialect)
        return Records("csv", table.records, scored, table.notes)
    # Lines have the field `text` too, so a template is a weaker hint of a table than `--field` is.
    is_hinted = names_field or not is_only_text or bool(dialect.delimiter or dialect.quotes)
    if named is None and (is_hinted or (has_template and known is None)):
        with suppress(LogprobeError):
            table = Table.find(source, wanted, dialect)
            # Below the first line, a cell with the name may be just a word in a line of text.
            may_have_title = is_hinted and (known is None or not is_only_text)
            is_first = table.header_line == 1
            if (table.width > 1 and (is_first or may_have_title)) or (known is None and is_first):
                return Records("csv", table.records, scored, table.notes)
    if not is_only_text:
        raise LogprobeError(f"As {known}, the only field is 'text'; see --format.")
    if known == "document":
        return Records(known, partial(document_records, source), scored)
    notes = [] if known else ["Taking each line as a text; --format chooses otherwise."]
    return Records("txt", partial(text_records, source), scored, notes)
