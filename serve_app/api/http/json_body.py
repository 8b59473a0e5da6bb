"""Parses a JSON body within limits on its depth and size, and without holding up other threads."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from logprobe_workers.messages.errors import RequestError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_MOST_FIELDS = 256
_MOST_CONTAINERS = 2_500_000  # the most questions, each with the most choices as ids, fit
_PARSED_AT_ONCE = 2 << 20  # bytes
_LONG_ARRAY = re.compile(rb"\[[0-9][0-9, \t\r\n]{2048,}+\]")
_SLICE_BYTES = 128 << 10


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
    """Checks depth and size before parsing, as an empty array takes thirty times its size."""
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


def loads_in_slices(body: bytes) -> Any:
    """Does what `orjson.loads` does, but takes long arrays of ids in slices, since no other thread
    runs during a parse."""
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
