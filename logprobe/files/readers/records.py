"""The records of text and JSON Lines files."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import orjson

from logprobe.errors import LogprobeError
from logprobe.files.readers.source import Source

_INTEGER_LIST, _MINUS_ZERO = re.compile(r"\[(\d+, ?){8}"), re.compile(r"-0(?![\d.])")
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


@dataclass(frozen=True)
class Record:
    line: int
    fields: dict[str, Any]
    error: str | None = None
    restored: dict[str, Any] | None = None  # the fields without what their format added

    @property
    def scored(self) -> dict[str, Any]:
        """The fields to score, while `fields` go to the output. Read them with `value_of`."""
        return self.fields if self.restored is None else self.restored


@dataclass(frozen=True)
class Number:
    """A JSON number as it was written: through a float it could lose digits."""

    literal: str


def dump_json(value: object) -> bytes:
    options = (
        orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    )
    return orjson.dumps(value, default=_as_json, option=options)


def load_json(text: str) -> Any:
    value = (_INTEGER_DECODER if _has_plain_ids(text) else _DECODER).decode(text)
    dump_json([value])  # a lone surrogate or too deep a nest could not be written again
    return value


def _has_plain_ids(text: str) -> bool:
    """Whether JSON has a list of integers, and Python's own hold all its integers as they are
    written. A `Number` for each id would cost more than scoring it on a GPU."""
    if not _INTEGER_LIST.search(text) or _MINUS_ZERO.search(text):
        return False
    return b"0" * 16 not in text.encode(errors="replace").translate(_DIGITS_AS_ZERO)


def is_integers(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def cell_text(value: object) -> str | None:
    """Returns a value for a column of text: a string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    text = dump_json(value).decode()
    return None if text == "null" else orjson.loads(text) if text[0] == '"' else text


def _as_json(value: object) -> object:
    """Converts a value that orjson does not know, such as Parquet's decimals and bytes."""
    if isinstance(value, Number | Decimal):
        return orjson.Fragment(value.literal if isinstance(value, Number) else f"{value:f}")
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)


def text_records(source: Source) -> Iterator[Record]:
    for number, line in source.lines():
        if line.strip():
            yield _text_record(number, line.removesuffix("\n"), source)


def document_records(source: Source) -> Iterator[Record]:
    yield _text_record(1, "".join(line for _, line in source.lines()), source)


def json_records(source: Source) -> Iterator[Record]:
    lines = ((number, line.strip()) for number, line in source.lines() if line.strip())
    for index, (number, line) in enumerate(lines):
        if index == 0 and line == "{":
            raise LogprobeError(
                f"{source.name} is an indented object, not JSON Lines or an array of rows. "
                "`jq -c .` puts each object on a line, and `jq .NAME` takes an array out of one."
            )
        if index == 1 and line == "[":
            raise LogprobeError(
                f"{source.name} has a line before the JSON array of line {number}. Delete it."
            )
        yield json_record(number, line, source)


def _text_record(number: int, text: str, source: Source) -> Record:
    problem = source.check(text)
    return Record(number, {} if problem else {"text": text}, problem)


def json_record(number: int, line: str, source: Source) -> Record:
    if problem := source.check(line):
        return Record(number, {}, problem)
    try:
        fields = load_json(line)
    except json.JSONDecodeError as error:
        return Record(number, {}, f"Not valid JSON: {error.msg} (column {error.colno}).")
    except (ValueError, RecursionError, orjson.JSONEncodeError) as error:
        return Record(number, {}, f"Not valid JSON: {error}.")
    if not isinstance(fields, dict):
        return Record(number, {}, 'Not a JSON object such as {"text": "..."}.')
    return Record(number, fields)


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name!r} appears twice")
    return fields


_OPTIONS: dict[str, Any] = {
    "object_pairs_hook": _unique_fields,
    "parse_float": Number,
    "parse_constant": lambda _: None,  # Python writes NaN and Infinity, which JSON lacks
}
_DECODER = json.JSONDecoder(parse_int=Number, **_OPTIONS)
_INTEGER_DECODER = json.JSONDecoder(**_OPTIONS)
