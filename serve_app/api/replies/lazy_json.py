"""JSON that is written while it is sent, so that a large reply is never held whole.

As Python objects a reply is many times larger than its scores, and one call that wrote it all
would hold up every other request.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from logprobe_workers.messages.reports import Scores

_VALUES_PER_RUN = 16_384
_HOLE = b"\0"  # JSON never holds one


@dataclass(frozen=True, slots=True)
class LazyList:
    """An array that can be written once. An item of type bytes is the JSON of one or more items."""

    items: Iterable[Any]


def encode(content: object) -> Iterator[bytes]:
    """In pieces, none of which ends inside a string."""
    lists: list[LazyList] = []

    def leave_hole(value: object) -> orjson.Fragment:
        if not isinstance(value, LazyList):
            raise TypeError
        lists.append(value)
        return orjson.Fragment(_HOLE)

    text = orjson.dumps(content, leave_hole, orjson.OPT_PASSTHROUGH_DATACLASS)
    before, *afters = text.split(_HOLE) if lists else [text]
    yield before
    for lazy, after in zip(lists, afters, strict=True):
        yield b"["
        for place, item in enumerate(lazy.items):
            if place:
                yield b","
            yield from (item,) if isinstance(item, bytes) else encode(item)
        yield b"]" + after


def as_run(items: list[Any]) -> bytes:
    return orjson.dumps(items)[1:-1]


def blocks(rows: int, values_per_row: int) -> Iterator[slice]:
    size = max(1, _VALUES_PER_RUN // values_per_row)
    return (slice(start, start + size) for start in range(0, rows, size))


def score_blocks(scores: Scores) -> Iterator[tuple[slice, Scores]]:
    values = sum([column.size for column in scores.columns.values()])
    if values > _VALUES_PER_RUN:
        for rows in blocks(len(scores), values // len(scores)):
            yield rows, scores.rows(rows)
    elif values:
        yield slice(None), scores


def score_runs(scores: Scores, write: Callable[[Scores], list[Any]]) -> Iterator[bytes]:
    """`write` gives one item for each row."""
    return (as_run(write(block)) for _, block in score_blocks(scores))
