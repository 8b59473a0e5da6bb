"""Alternatives as JSON, joined from fragments that are encoded once for each vocabulary entry.

They are most of a reply, and an object for each would take most of the ingress's time.
"""

from typing import Any

import numpy as np
import orjson

from logprobe_workers.messages.reports import Column
from serve_app.api.replies.spelling import Spelling, id_name, key_fragment

MINUS_INFINITY = -9999.0


def finite(logprobs: Column) -> Column:
    """Replaces minus infinity, which strict JSON cannot hold."""
    return np.where(logprobs == -np.inf, MINUS_INFINITY, logprobs)


def json_floats(logprobs: Column) -> Any:
    return finite(logprobs).tolist()


def as_entries(ids: Column, logprobs: Column, spelling: Spelling) -> list[orjson.Fragment]:
    """For each of [rows, k], an array of `{token, logprob, bytes}`."""
    rows, count = ids.shape
    if not count:
        return [orjson.Fragment(b"[]")] * rows
    flat = ids.ravel()
    parts = _interleaved(
        spelling.heads[flat].tolist(), _numbers(logprobs), spelling.tails[flat].tolist()
    )
    return [
        orjson.Fragment(b"[%b]" % b"".join(parts[start : start + 3 * count])[:-1])
        for start in range(0, len(parts), 3 * count)
    ]


def keyed(ids: Column, logprobs: Column, spelling: Spelling) -> bytes:
    """For each of [rows, 1 + k], an object from spellings to logprobs. A row begins with the token
    itself, which is not repeated."""
    kept = ids != ids[:, :1]
    kept[:, 0] = True
    keys = spelling.later_keys[ids]
    keys[:, 0] = spelling.first_keys[ids[:, 0]]
    if spelling.duplicates:
        _rename_duplicates(keys, ids, kept, spelling)
    return b"".join(_interleaved(keys[kept].tolist(), _numbers(logprobs[kept])))[2:] + b"}"


def by_id(ids: Column, logprobs: Column, ranks: Column, spelling: Spelling) -> bytes:
    """As `keyed`, but from ids to `{logprob, rank, decoded_token}`."""
    kept = ids != ids[:, :1]
    kept[:, 0] = True
    keys = spelling.later_id_keys[ids]
    keys[:, 0] = spelling.first_id_keys[ids[:, 0]]
    places = orjson.dumps(ranks[kept], option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")
    parts = _interleaved(
        keys[kept].tolist(),
        _numbers(logprobs[kept]),
        [b',"rank":'] * len(places),
        places,
        spelling.decoded_tails[ids[kept]].tolist(),
    )
    return b"".join(parts)[2:] + b"}"


def _rename_duplicates(keys: Column, ids: Column, kept: Column, spelling: Spelling) -> None:
    """Of ids with one spelling, the first in a row keeps it."""
    spellings = np.where(kept, spelling.first_with_spelling[ids], -1)
    order = spellings.argsort(axis=1, kind="stable")
    ordered = np.take_along_axis(spellings, order, axis=1)
    for row, place in np.argwhere(ordered[:, 1:] == ordered[:, :-1]):
        column = order[row, place + 1]
        keys[row, column] = key_fragment(id_name(ids[row, column]))


def _numbers(logprobs: Column) -> list[bytes]:
    """Writes each in float64's digits: float32's shortest would parse to another number."""
    numbers = finite(logprobs).astype(np.float64).ravel()
    return orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")


def _interleaved(*columns: list[bytes]) -> list[bytes]:
    parts = columns[0] * len(columns)
    for place, column in enumerate(columns):
        parts[place :: len(columns)] = column
    return parts
