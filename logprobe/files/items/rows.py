"""The rows of an input: each record with what is to be scored, or the reason that it has none."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from logprobe.errors import InputError, LogprobeError
from logprobe.files.items.builder import Item, ItemBuilder
from logprobe.files.items.fields import Fields, has_field
from logprobe.files.items.labels import Labels
from logprobe.files.items.long_cells import is_long
from logprobe.files.items.results import ResultColumns
from logprobe.files.readers.formats import Records
from logprobe.files.readers.records import Record
from logprobe.scoring.choices import Question

_MOST_GROUPS = 1000


@dataclass(frozen=True)
class Row:
    line: int
    fields: Fields
    item: Item | InputError
    right_option: str | None = None
    group: str | None = None


class Rows:
    """An input's rows. They can be iterated more than once, one pass at a time."""

    def __init__(self, records: Records, builder: ItemBuilder, labels: Labels) -> None:
        self.records, self._builder, self.labels = records, builder, labels
        self.count = 0
        self.dotted_name: str | None = None  # a field named like a column of results
        self.long_name: str | None = None  # a field too long to repeat for each word or token
        self._are_spaced: set[bool] = set()

    def check(self, added: ResultColumns) -> None:
        """Reads all records once, to count them, to show the labels to `labels`, and to raise on a
        fault of the whole file before any output."""
        builder, result_field, lifted = self._builder, added.field, added.names[1:]
        flagged = {"--label-field": builder.label_field, "--group-by": builder.group_field}
        unseen = {flag: name for flag, name in flagged.items() if name}
        groups = set()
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
            if added.rows and self.long_name is None:
                self.long_name = next((n for n, own in record.fields.items() if is_long(own)), None)
            unseen = {f: name for f, name in unseen.items() if not has_field(record.fields, name)}
            groups.add(builder.group(record.scored))
            if len(groups) > _MOST_GROUPS:
                raise LogprobeError(
                    f"The field {builder.group_field!r} has more than {_MOST_GROUPS} values, "
                    "which is too many for --group-by."
                )
            with suppress(InputError):
                self._observe(record.scored)
        if unseen and self.count:
            flag, name = unseen.popitem()
            raise LogprobeError(f"No row has the field {name!r}; see {flag}.")
        self.labels.check_unambiguous()

    @property
    def lacks_spaces(self) -> bool:
        """Whether no prompt has a space between it and its options."""
        return self._are_spaced == {False}

    def __iter__(self) -> Iterator[Row]:
        return map(self.row, self.records)

    def _observe(self, fields: Fields) -> None:
        if (questions := self._builder.questions) is None:
            return
        if (label := questions.label(fields)) is not None:
            self.labels.observe(label)
        item = self._builder.item(fields) if questions.differ_by_row else None
        if isinstance(item, Question) and isinstance(item.prompt, str) and item.prompt:
            joins = (item.prompt[-1], *(choice[:1] for choice in item.choices.texts))
            self._are_spaced.add(any(side.isspace() for side in joins))

    def row(self, record: Record) -> Row:
        group = self._builder.group(record.scored)
        try:
            if record.error:
                raise InputError(record.error)
            item, right = self._builder.item(record.scored), self._right_option(record.scored)
            return Row(record.line, record.fields, item, right, group)
        except InputError as error:
            return Row(record.line, record.fields, error, None, group)

    def _right_option(self, fields: Fields) -> str | None:
        if (questions := self._builder.questions) is None:
            return None
        label = questions.label(fields)
        return (
            questions.unlabelled_answer(fields)
            if label is None
            else self.labels.right_option(label)
        )


def name_clash(where: str, name: str) -> LogprobeError:
    return LogprobeError(
        f"{where} already has a field {name!r}. Give the results another name with --result-field."
    )
