"""Whole columns of numbers in replies: as JSON, or as bytes."""

import base64
import io
from typing import Annotated, Any

import numpy as np
import orjson

from logprobe_workers.messages.reports import Column
from serve_app.api.replies.alternatives import finite
from serve_app.api.replies.lazy_json import LazyList, blocks, encodes

Base64 = Annotated[orjson.Fragment, encodes(str)]


def as_json(column: Column) -> LazyList[Any]:
    """Writes a column. Floats get float64's digits, and so parse to a binary reply's numbers."""

    def write(rows: slice) -> bytes:
        part = column[rows]
        part = finite(part).astype(np.float64) if part.dtype.kind == "f" else part
        return orjson.dumps(np.ascontiguousarray(part), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]

    return LazyList(map(write, blocks(len(column), max(1, column[:1].size))))


def as_safetensors(columns: dict[str, Column], metadata: dict[str, Any]) -> list[memoryview]:
    """The file's parts, which are the columns themselves: the library would copy them twice."""
    header: dict[str, object] = {"__metadata__": metadata}
    parts, size = [], 0
    for name, column in sorted(columns.items(), key=lambda item: -item[1].itemsize):  # aligned
        kind, end = f"{column.dtype.kind.upper()}{8 * column.itemsize}", size + column.nbytes
        header[name] = {"dtype": kind, "shape": column.shape, "data_offsets": (size, end)}
        parts.append(column.ravel().view(np.uint8).data)
        size = end
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *parts]


def as_lists(column: Column) -> LazyList[list[int]]:
    """Writes a column whose items are arrays of different lengths."""
    return LazyList(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY) for row in column)


def as_npy(array: Column) -> Base64:
    np.save(file := io.BytesIO(), array)
    return as_base64(file.getvalue())


def as_base64(data: bytes) -> Base64:
    return orjson.Fragment(b'"%b"' % base64.b64encode(data))
