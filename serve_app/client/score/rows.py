"""The rows of an input: each record with the text to score, or the reason that it has none."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from serve_app.client.score.errors import BadRowError, ScoreError
from serve_app.client.score.records import (
    Number,
    Record,
    document_records,
    json_records,
    text_records,
)
from serve_app.client.score.source import Source
from serve_app.client.score.tables import Table, plain_name

FORMATS = {
    ".txt": "txt",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
}
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}
_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}]+)\}")


@dataclass(frozen=True)
class Row:
    line: int
    fields: dict[str, Any]
    text: str = ""
    error: str | None = None


def unescape(text: str) -> str:
    """Line breaks and tabs are hard to type in a shell."""
    return re.sub(r"\\[nt\\]", lambda found: _ESCAPES[found[0]], text)


class Template:
    """How a row's fields become its text: one field as it is, or several in a pattern."""

    def __init__(self, field: str | None, pattern: str | None) -> None:
        if field is not None and pattern is not None:
            raise ScoreError("Give --field or --template, not both; a template names its {fields}.")
        self._pattern = pattern
        self.names = [field or "text"]
        if pattern is not None:
            self.names = [name for name in _TEMPLATE_PART.findall(pattern) if name]
        if not self.names:
            raise ScoreError("--template needs a field in braces, such as {text}.")

    def fill(self, fields: dict[str, Any]) -> str:
        values = {name: _value(fields, name) for name in self.names}
        if not any(value.strip() for value in values.values()):
            raise BadRowError("The text is empty.")
        if self._pattern is None:
            return values[self.names[0]]
        return _TEMPLATE_PART.sub(
            lambda found: values[found[1]] if found[1] else _ESCAPES[found[0]], self._pattern
        )


class Rows:
    """Can be iterated more than once, one pass at a time."""

    def __init__(
        self,
        source: Source,
        file_format: str | None,
        delimiter: str | None,
        template: Template,
        result_field: str,
    ) -> None:
        self.source = source
        self._template = template
        self._result_field = result_field
        named = file_format or FORMATS.get(Path(source.name).suffix.lower())
        self.format = named or _guess_format(source)
        self.notes = []  # what was assumed about the file
        self._records: Callable[[], Iterator[Record]]
        if self.format == "csv":
            table = Table.find(source, template.names, delimiter)
            self._records = table.records
            if table.header_line > 1:
                self.notes.append(f"Taking line {table.header_line} as the header.")
            return
        readers = {"txt": text_records, "jsonl": json_records, "document": document_records}
        self._records = partial(readers[self.format], source)
        if self.format != "jsonl" and set(map(plain_name, template.names)) != {"text"}:
            raise ScoreError(f"As {self.format}, the only field is 'text'; see --format.")
        if not named and self.format == "txt":
            self.notes.append("Taking each line as a text; --format chooses otherwise.")

    def __iter__(self) -> Iterator[Row]:
        for record in self._records():
            if self._result_field in record.fields:
                raise ScoreError(
                    f"Line {record.line} has a field {self._result_field!r} of its own. "
                    "Give the results another name with --result-field."
                )
            try:
                if record.error:
                    raise BadRowError(record.error)
                yield Row(record.line, record.fields, self._template.fill(record.fields))
            except BadRowError as error:
                yield Row(record.line, record.fields, error=str(error))


def _value(fields: dict[str, Any], name: str) -> str:
    keys = [name] if name in fields else [k for k in fields if plain_name(k) == plain_name(name)]
    if len(keys) != 1:
        present = ", ".join(map(repr, fields))[:200] or "none"
        raise BadRowError(f"Has no field {name!r} (its fields: {present}); see --field.")
    value = fields[keys[0]]
    if isinstance(value, Number):
        return value.spelling
    if not isinstance(value, str):
        raise BadRowError(f"The field {name!r} is not text.")
    return value


def _guess_format(source: Source) -> str:
    first = next((line.strip() for _, line in source.lines() if line.strip()), "")
    return "jsonl" if re.match(r'\[?\s*\{\s*"|[\[{]$', first) else "txt"
