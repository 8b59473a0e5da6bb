"""Reads a row's optional fields, and those that hold lists or objects."""

import ast
from contextlib import suppress
from typing import Any

import orjson

from logprobe.errors import InputError
from logprobe.files.items.templates import value_of
from logprobe.files.readers.formats import CHAT_FIELDS
from logprobe.files.readers.records import dump_json, load_json
from logprobe.files.readers.tables import name_key

Fields = dict[str, Any]


def has_field(fields: Fields, name: str) -> bool:
    return name_key(name) in map(name_key, fields)


def optional(fields: Fields, name: str) -> Any:
    return value_of(fields, name, "--help") if has_field(fields, name) else None


def chat_fields(fields: Fields) -> list[object]:
    """Returns the row's tools and the variables of its chat template."""
    return [with_plain_numbers(_chat_field(fields, name)) for name in CHAT_FIELDS]


def _chat_field(fields: Fields, name: str) -> Any:
    """Returns an optional field. JSON text stays text, which shows that Arrow has not padded it."""
    value = optional(fields, name)
    is_python = isinstance(value, str) and value.lstrip("[").startswith("{'")
    return parsed_field(fields, name, "--help") if is_python else value


def with_plain_numbers(value: object) -> object:
    try:
        return orjson.loads(dump_json(value))
    except ValueError as error:
        raise InputError("A message holds a number that is too large.") from error


def parsed_field(fields: Fields, name: str, flag: str) -> Any:
    """Returns a field's list or object. A cell has it as JSON, or from pandas as Python."""
    if not isinstance(value := value_of(fields, name, flag), str):
        return value
    with suppress(ValueError, RecursionError, orjson.JSONEncodeError):
        return load_json(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # Only an exact repr, since Python would read numpy's ['a' 'b'] as ['ab'].
        if repr(parsed := ast.literal_eval(value.strip())) == value.strip():
            return load_json(dump_json(parsed).decode())
    raise InputError(f'The field {name!r} is not a list in JSON, such as ["a", "b"].')
