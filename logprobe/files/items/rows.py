"""The rows of an input: each record with what is to be scored, or the reason that it has none."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from logprobe.errors import InputError, LogprobeError
from logprobe.files.items.builder import Fields, Item, ItemBuilder, has_field
from logprobe.files.items.labels import Labels
from logprobe.files.items.results import ResultColumns
from logprobe.files.readers.formats import Records
from logprobe.files.readers.records import Record
from logprobe.scoring.choices import Question


@dataclass(frozen=True)
class Row:
    line: int
    fields: Fields
    item: Item | InputError
    right_option: str | None = None


class Rows:
    """An input's rows. They can be iterated more than once, one pass at a time."""

    def __init__(self, records: Records, builder: ItemBuilder, labels: Labels) -> None:
        self.records, self._builder, self.labels = records, builder, labels
        self.count = 0
        self.dotted_name: str | None = None  # a field named like a column of results
        self._are_spaced: set[bool] = set()

    def check(self, added: ResultColumns) -> None:
        """Reads all records once, to count them, to show the labels to `labels`, and to raise on a
        fault of the whole file before any output."""
        builder, result_field, lifted = self._builder, added.field, added.names[1:]
        lacks_labels = bool(builder.label_field)
        for record in self.records:
            if result_field in record.fields:
                raise name_clash(f"Line {record.line}", result_field)
            if taken := [name for name in lifted if name in record.fields]:
                raise LogprobeError(
                    f"Line {record.line} already has {taken[0]!r}; remove that field."
                )
            self.count += 1
            dotted = (name for name in record.fields if name.startswith(f"{result_field}."))
            self.dotted_name = self.dotted_name or next(dotted, None)
            lacks_labels = lacks_labels and not has_field(record.fields, builder.label_field or "")
            with suppress(InputError):
                self._observe(record.scored)
        if lacks_labels and self.count:
            raise LogprobeError(f"No row has the field {builder.label_field!r}; see --label-field.")
        self.labels.check_unambiguous()

    @property
    def lacks_spaces(self) -> bool:
        """Whether no prompt has a space between it and its options."""
        return self._are_spaced == {False}

    def __iter__(self) -> Iterator[Row]:
        return map(self.row, self.records)

    def _observe(self, fields: Fields) -> None:
        if (label := self._builder.label(fields)) is not None:
            self.labels.observe(label)
        if self._builder.choices_field and isinstance(item := self._builder.item(fields), Question):
            joins = (item.prompt[-1], *(choice[:1] for choice in item.choices.texts))
            self._are_spaced.add(any(str(side).isspace() for side in joins))

    def row(self, record: Record) -> Row:
        try:
            if record.error:
                raise InputError(record.error)
            item, label = self._builder.item(record.scored), self._builder.label(record.scored)
            right = None if label is None else self.labels.right_option(label)
            return Row(record.line, record.fields, item, right)
        except InputError as error:
            return Row(record.line, record.fields, error)


def name_clash(where: str, name: str) -> LogprobeError:
    return LogprobeError(
        f"{where} already has a field {name!r}. Give the results another name with --result-field."
    )
