"""Restores conversations and tools to what they were before Arrow gave them one type.

A struct has every key of any row, with null where a row had none. One fraction makes floats of all
the whole numbers under its key, and a text may be taken for a date. A chat template prints calls'
arguments and tools as they are, so each of these would be scored.
"""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import orjson
import pyarrow as pa

from logprobe.errors import InputError
from logprobe.files.readers.arrow_values import is_integer_list, is_list
from logprobe.files.readers.records import load_json
from logprobe.files.readers.tables import name_key

Path = tuple[str, ...]  # a column's name and the keys below it; a list adds none


def is_rendered_as_json(path: Path) -> bool:
    """Whether a chat template writes the values here as JSON."""
    return name_key(path[0]) == "tools" or "arguments" in path[1:]


def has_rendered_floats(kind: pa.DataType, path: Path) -> bool:
    if pa.types.is_struct(kind):
        return any(has_rendered_floats(field.type, (*path, field.name)) for field in kind)
    if pa.types.is_map(kind) or is_list(kind):
        return has_rendered_floats(_inner(kind), path)
    return pa.types.is_floating(kind) and is_rendered_as_json(path)


def fractions_in(value: Any, kind: pa.DataType, path: Path) -> Iterator[Path]:
    """Yields the paths at which the value has a float that is not whole."""
    if isinstance(value, float) and not value.is_integer():
        yield path
    elif value and pa.types.is_struct(kind):
        for field in kind:
            yield from fractions_in(value[field.name], field.type, (*path, field.name))
    elif value and (is_list(kind) or (pa.types.is_map(kind) and isinstance(value, dict))):
        for item in value.values() if isinstance(value, dict) else value:
            yield from fractions_in(item, _inner(kind), path)


@dataclass(frozen=True)
class Unpadding:
    fields: list[pa.Field]  # the columns that are scored
    fractions: Container[Path]  # of all rows

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """Returns the row to score. A value that cannot be restored becomes an `InputError`."""
        scored, tools = dict(row), None
        # Tools come first, since their schemas say which arguments are integers.
        for field in sorted(self.fields, key=lambda field: name_key(field.name) != "tools"):
            try:
                restorer = _Restorer(self.fractions, _parameters_by_name(tools))
                scored[field.name] = restorer.value(row[field.name], field.type, (field.name,), {})
            except InputError as error:
                scored[field.name] = error
            tools = scored[field.name] if name_key(field.name) == "tools" else tools
        return scored


@dataclass(frozen=True)
class _Restorer:
    fractions: Container[Path]
    parameters: dict[str, Any]  # the schema of each tool's arguments

    def value(self, value: Any, kind: pa.DataType, path: Path, schema: Any) -> Any:
        """Returns the restored value. `schema` is its JSON Schema, if the row's tools give one."""
        if value is None or is_integer_list(kind):
            return value
        if isinstance(kind, pa.JsonType):  # how `datasets` stores what has no one type
            with suppress(ValueError, RecursionError, orjson.JSONEncodeError):
                return load_json(value)
        if pa.types.is_struct(kind):
            return self._struct(value, kind, path, schema)
        if is_list(kind):
            return [self.value(item, _inner(kind), path, _at(schema, "items")) for item in value]
        if pa.types.is_map(kind) and isinstance(value, dict):
            return {
                key: self.value(item, _inner(kind), path, _at(schema, "properties", key))
                for key, item in value.items()
            }
        return self._scalar(value, path, schema) if is_rendered_as_json(path) else value

    def _struct(self, value: Any, kind: pa.DataType, path: Path, schema: Any) -> dict[str, Any]:
        kept = {}
        for field in kind:
            key, below = field.name, (*path, field.name)
            if pa.types.is_null(field.type) and is_rendered_as_json(path):
                raise _lost_value(below, "is null in some row, and Parquet does not say in which")
            if value[key] is None and (key != "content" or is_rendered_as_json(path)):
                continue
            if key == "arguments" and not is_rendered_as_json(path):
                inner = self.parameters.get(str(value.get("name")))
            elif name_key(path[0]) == "tools":
                inner = value  # a schema's bounds and default have its own type
            else:
                inner = _at(schema, "properties", key)
            kept[key] = self.value(value[key], field.type, below, inner)
        return kept

    def _scalar(self, value: Any, path: Path, schema: Any) -> Any:
        if not isinstance(value, str | int | float | Decimal):
            raise _lost_value(path, "has a type that JSON lacks, so its original text is lost")
        if not (isinstance(value, float) and value.is_integer()):
            return value
        if _at(schema, "type") == "integer":
            return int(value)
        if path in self.fractions:
            raise _lost_value(path, f"may have been {int(value)} or {value}")
        return value


def _inner(kind: pa.DataType) -> pa.DataType:
    return kind.item_type if pa.types.is_map(kind) else kind.value_type


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _parameters_by_name(tools: Any) -> dict[str, Any]:
    if isinstance(tools, str):
        with suppress(ValueError):
            tools = orjson.loads(tools)
    functions = [_at(t, "function") or t for t in tools] if isinstance(tools, list) else []
    return {str(_at(function, "name")): _at(function, "parameters") for function in functions}


def _lost_value(path: Path, problem: str) -> InputError:
    return InputError(
        f"{'.'.join(path)[:200]} {problem}. Store tools and arguments as JSON text, or score the "
        "rows that the table was made of."
    )
