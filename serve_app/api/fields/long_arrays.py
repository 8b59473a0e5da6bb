"""Parses a large body's long arrays of ids in slices, since no other thread runs during a parse."""

import re
import secrets
from collections.abc import Iterator
from typing import Any

import orjson

_LONG_ARRAY = re.compile(rb"\[[0-9][0-9, \t\r\n]{2048,}+\]")
_SLICE_BYTES = 128 << 10


def loads_in_slices(body: bytes) -> Any:
    """The same as `orjson.loads`."""
    arrays: dict[str, list[int]] = {}
    parts, taken, secret = [], 0, secrets.token_hex(16)
    for start, end in _outside_strings(body):
        arrays[name := f"{secret}{len(arrays)}"] = _numbers(body, start + 1, end - 1)
        # Spaces keep any later fault in its column.
        parts += [body[taken:start], orjson.dumps([name]).ljust(end - start)]
        taken = end
    data = orjson.loads(b"".join([*parts, body[taken:]]))
    containers = [top := [data]]
    while arrays and containers:
        container: Any = containers.pop()
        for key, value in container.items() if type(container) is dict else enumerate(container):
            if type(value) is list and value and type(value[0]) is str and value[0] in arrays:
                container[key] = arrays.pop(value[0])
            elif type(value) in (list, dict):
                containers.append(value)
    return top[0]


def _outside_strings(body: bytes) -> Iterator[tuple[int, int]]:
    quotes = counted = 0
    for match in _LONG_ARRAY.finditer(body):
        between = body[counted : match.start()].replace(b"\\\\", b"")
        quotes, counted = quotes + between.count(b'"') - between.count(b'\\"'), match.end()
        if quotes % 2 == 0:
            yield match.span()


def _numbers(body: bytes, start: int, end: int) -> list[int]:
    numbers: list[int] = []
    while start <= end:
        comma = body.find(b",", start + _SLICE_BYTES, end)
        cut = end if comma < 0 else comma
        try:  # the zero makes a stray comma at either end a fault
            numbers += orjson.loads(b"[%b,0]" % body[start:cut])[:-1]
        except orjson.JSONDecodeError as error:
            raise ValueError(f"{error.msg} near byte {start + error.pos}") from error
        start = cut + 1
    return numbers
