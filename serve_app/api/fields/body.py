"""Reads and validates request bodies. Whatever is wrong with one becomes a `RequestError`."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar, TypeVar

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from logprobe_workers.messages.errors import RequestError
from serve_app.api.fields.long_arrays import loads_in_slices

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_PARSED_AT_ONCE = 2 << 20  # bytes
_MOST_FIELDS = 256
_MOST_CONTAINERS = 2_500_000  # the most questions, each with the most choices as ids, fit


class Fields(BaseModel):
    """A JSON object in which null means absent."""

    model_config = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    without_effect: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data

    def unknown_inside(self, data: dict[str, Any]) -> Iterator[str]:
        """The unknown fields of the objects within this one, which was made from `data`."""
        for name, given in data.items():
            parsed = vars(self).get(name)
            if isinstance(parsed, Fields) and given is not None:
                parsed, given = [parsed], [given]
            is_nested = isinstance(parsed, list) and parsed and isinstance(parsed[0], Fields)
            if is_nested and isinstance(given, list):
                for inner, own in zip(parsed or (), given, strict=True):
                    known = _known_names(inner.__class__)
                    yield from (f"{name}.{key}" for key in own if key not in known)
                    yield from (f"{name}.{key}" for key in inner.unknown_inside(own))


@cache
def _known_names(kind: Any) -> frozenset[str]:
    fields = (field.alias or name for name, field in kind.model_fields.items())
    return frozenset([*fields, *kind.without_effect, *getattr(kind, "unsupported", ())])


class Body(Fields):
    """A request body, which knows the fields that it does not act on."""

    # Fields that would change the result, with the values at which they would not.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @classmethod
    def unknown_fields(cls, data: dict[str, Any]) -> list[str]:
        """Also refuses unsupported fields that are set."""
        unknown = []
        for name, value in data.items():
            if name not in _known_names(cls):
                unknown.append(name)
            elif name in cls.model_fields or name in cls.without_effect:
                continue
            elif value is not None and value not in cls.unsupported.get(name, [value]):
                raise RequestError(
                    f"`{name}` is not supported.", name, code="unsupported_parameter"
                )
        return unknown

    @classmethod
    def unknown_within(cls, outer: dict[str, Any], name: str) -> list[str]:
        """The same for an object of this kind in a field of another."""
        inner = outer.get(name)
        try:
            unknown = cls.unknown_fields(inner) if isinstance(inner, dict) else []
        except RequestError as error:
            raise error.within(name) from None
        return [f"{name}.{own}" for own in unknown[:_MOST_FIELDS]]


Schema = TypeVar("Schema", bound=BaseModel)


def parse_object(body: bytes, max_depth: int) -> dict[str, Any]:
    try:
        body = body.decode(json.detect_encoding(body)).encode()
        _check_structure(body, max_depth)
        data = loads_in_slices(body) if len(body) > _PARSED_AT_ONCE else orjson.loads(body)
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from error
    if not isinstance(data, dict):
        raise RequestError("The request body must be a JSON object.")
    if len(data) > _MOST_FIELDS:
        raise RequestError(f"The request body has more fields than the limit of {_MOST_FIELDS}.")
    return data


def _check_structure(body: bytes, max_depth: int) -> None:
    """Before parsing, since an empty array takes thirty times its size in memory."""
    if body.count(b"[") + body.count(b"{") <= max_depth:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.count_nonzero(opens) > _MOST_CONTAINERS:
        raise RequestError(
            f"The request body has more arrays and objects than the limit of {_MOST_CONTAINERS}."
        )
    depths = np.cumsum(opens.astype(np.int8) * 2 - 1, dtype=np.int32)
    if depths.max(initial=0) > max_depth:
        raise RequestError(f"The request body is nested deeper than the limit of {max_depth}.")


def validate(schema: type[Schema], data: dict[str, Any]) -> Schema:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p[:64]}" for p in first["loc"])
        param, reason = path.lstrip("."), first["msg"].removeprefix("Value error, ")[:300]
        message = (
            f"`{param}` is required." if first["type"] == "missing" else f"`{param}`: {reason}."
        )
        raise RequestError(message if param else f"{reason}.", param or None) from error


def check_limit(count: int, limit: int, param: str, unit: str = "") -> None:
    if count > limit:
        amount = f"has {count} {unit}" if unit else f"is {count}"
        raise RequestError(f"`{param}` {amount}; the limit is {limit}.", param)


def refuse_inside(items: Any, param: str, options: set[str]) -> None:
    """The items of the list `param`, not yet validated, may set none of these."""
    for place, item in enumerate(items) if isinstance(items, list) else ():
        for name in options.intersection(item) if isinstance(item, dict) else ():
            if item[name] is not None:
                message = f"`{name}` belongs beside `{param}`, not inside."
                raise RequestError(message, f"{param}[{place}].{name}")
