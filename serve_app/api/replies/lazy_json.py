"""JSON that is written while it is sent, so that a large reply is never held whole.

As Python objects a reply is many times larger than its scores, and one call that wrote it all
would hold up every other request.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar, get_args

import orjson
from pydantic import GetCoreSchemaHandler, GetPydanticSchema

from logprobe_workers.messages.reports import Scores

_VALUES_PER_BLOCK = 16_384
_HOLE = b"\0"  # JSON never holds one


Json = dict[str, Any]
Item = TypeVar("Item", covariant=True)


class LazyList(Generic[Item]):
    """An array that can be written once. Bytes among the items are the JSON of one or more."""

    def __init__(self, items: Iterable[Item | bytes]) -> None:
        self.items = items

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return handler.generate_schema(list.__class_getitem__(get_args(source)))


def encodes(kind: Any) -> GetPydanticSchema:
    """Annotates an `orjson.Fragment` with the type whose JSON it holds, for `/openapi.json`."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(kind))


def encode(content: object) -> Iterator[bytes]:
    """Yields the JSON in pieces, none of which ends inside a string."""
    lists: list[LazyList[object]] = []

    def leave_hole(value: object) -> orjson.Fragment:
        if not isinstance(value, LazyList):
            raise TypeError
        lists.append(value)
        return orjson.Fragment(_HOLE)

    text = orjson.dumps(content, leave_hole)
    before, *afters = text.split(_HOLE) if lists else [text]
    yield before
    for lazy, after in zip(lists, afters, strict=True):
        yield b"["
        for place, item in enumerate(lazy.items):
            if place:
                yield b","
            yield from (item,) if isinstance(item, bytes) else encode(item)
        yield b"]" + after


def encode_items(items: list[Any]) -> bytes:
    return orjson.dumps(items)[1:-1]


def blocks(rows: int, values_per_row: int) -> Iterator[slice]:
    size = max(1, _VALUES_PER_BLOCK // values_per_row)
    return (slice(start, start + size) for start in range(0, rows, size))


def score_blocks(scores: Scores) -> Iterator[tuple[slice, Scores]]:
    values = sum([column.size for column in scores.columns.values()])
    if values > _VALUES_PER_BLOCK:
        for rows in blocks(len(scores), values // len(scores)):
            yield rows, scores.rows(rows)
    elif values:
        yield slice(None), scores


def lazy_rows(scores: Scores, write: Callable[[Scores], list[Item]]) -> LazyList[Item]:
    """An array with one item for each row, which `write` makes for a block of rows at a time."""
    return LazyList(encode_items(write(block)) for _, block in score_blocks(scores))
