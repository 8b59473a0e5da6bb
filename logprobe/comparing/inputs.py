"""The texts or conversations of a comparison: a file's rows, or a list."""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from logprobe.arguments import as_list, read_each, read_text
from logprobe.errors import EmptyTextError, InputError, LogprobeError
from logprobe.files.items.builder import ItemBuilder
from logprobe.files.items.images import WithImages
from logprobe.files.items.questions import CHOICE_FLAGS
from logprobe.files.readers.formats import FORMATS, Records, open_records
from logprobe.files.readers.source import open_source
from logprobe.files.readers.tables import Dialect
from logprobe.scoring.conversations import Conversation
from logprobe.scoring.texts import Passage

Text = str | os.PathLike[str] | Iterable[Any]

_ONLY_FOR_SCORE = (
    *CHOICE_FLAGS,
    "label_field",
    "pair_fields",
    "ids_field",
    "image_field",
    "group_by",
    "calibrate",
)


@dataclass(frozen=True)
class Reading:
    """How a file is read: the flags of `logprobe score` with these names."""

    format: str | None = None
    field: str | None = None
    template: str | None = None
    context: str | None = None
    messages_field: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quotes: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise LogprobeError(f"`format` must be one of {', '.join(FORMATS)}.")
        if self.field is not None and self.template is not None:
            raise LogprobeError("Give `field` or `template`, not both.")
        for name in ("field", "template", "context") if self.messages_field else ():
            if getattr(self, name):
                raise LogprobeError(f"`{name}` does not apply with `messages_field`.")


class Row(NamedTuple):
    line: int  # from 1
    where: str  # as an error names it
    item: Passage | Conversation


@contextmanager
def open_rows(text: Text, reading: Reading) -> Iterator[tuple[Iterable[Row], list[str]]]:
    """Yields the rows, without those whose text is empty, and what the reader has assumed. It has
    read all of them once by then, and raises for the first that is bad."""
    if not isinstance(text, str | os.PathLike):
        if name := next((name for name, value in asdict(reading).items() if value), None):
            raise LogprobeError(f"`{name}` applies to a file, not to a list.")
        yield _listed_rows(as_list(text, "text")), []
        return
    if text != "-" and not os.path.exists(text):
        raise LogprobeError(f"There is no file {os.fspath(text)[:200]!r}; `text` names a file.")
    builder = ItemBuilder(Namespace(**asdict(reading), **dict.fromkeys(_ONLY_FOR_SCORE)))
    dialect = Dialect(reading.delimiter, reading.quotes, reading.sheet)
    hints = bool(reading.template), bool(reading.field)
    with open_source(None if text == "-" else Path(text), reading.encoding) as source:
        records = open_records(source, reading.format, builder.names, dialect, *hints)
        if not sum(1 for _ in _file_rows(source.name, records, builder)):
            raise LogprobeError(f"{source.name} has no text.")
        yield _file_rows(source.name, records, builder), records.notes


def _file_rows(name: str, records: Records, builder: ItemBuilder) -> Iterator[Row]:
    for record in records:
        where = f"{name}, line {record.line}"
        try:
            if record.error:
                raise InputError(record.error)
            item = builder.item(record.scored)
        except EmptyTextError:  # data sets such as WikiText have many
            continue
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if isinstance(item, WithImages):
            raise InputError(f"{where}: Models are not compared on images.")
        assert isinstance(item, Passage | Conversation)
        yield Row(record.line, where, item)


def _listed_rows(given: list[Any]) -> list[Row]:
    rows = [
        Row(index + 1, f"`text[{index}]`", item)
        for index, item in enumerate(read_each(zip(given), "text", _listed_item))
        if isinstance(item, Conversation) or item.text.strip()
    ]
    if not rows:
        raise LogprobeError("`text` has no text.")
    return rows


def _listed_item(given: object) -> Passage | Conversation:
    is_text = isinstance(given, str) or not isinstance(given, Iterable)
    return Passage(read_text(given)) if is_text else Conversation.of(given)
