"""Items go to the API in batches, several at a time, and come back in their order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Protocol, TypeVar

from more_itertools import constrained_batches

from logprobe.errors import InputError

_BATCH_CHARS = 32 * 1024


class Sized(Protocol):
    @property
    def characters(self) -> int: ...


Value = TypeVar("Value")
Item = TypeVar("Item", bound=Sized)
# A result for each item. If one is bad, it raises `InputError`.
Scorer = Callable[[list[Item]], Coroutine[Any, Any, list[Value]]]


def score_in_batches(
    items: Iterable[Item | InputError], score: Scorer[Item, Value], size: int, concurrency: int
) -> AsyncGenerator[list[Value | InputError], None]:
    """A bad item has an error in its place, and so keeps one that comes as an error."""
    batches = constrained_batches(items, _BATCH_CHARS, size, _characters, strict=False)
    # With as many waiting as running, a slow batch at the front does not leave the server idle.
    return in_order((_score_batch(batch, score) for batch in batches), 2 * concurrency)


async def in_order(
    work: Iterable[Coroutine[Any, Any, Value]], ahead: int
) -> AsyncGenerator[Value, None]:
    """The results of `work` in its order, with at most `ahead` of it begun and not yet taken."""
    tasks: deque[asyncio.Task[Value]] = deque()
    try:
        for coroutine in work:
            tasks.append(asyncio.create_task(coroutine))
            if len(tasks) >= ahead:
                yield await tasks.popleft()
        while tasks:
            yield await tasks.popleft()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def all_of(work: Iterable[Coroutine[Any, Any, Value]], ahead: int) -> list[Value]:
    async with aclosing(in_order(work, ahead)) as results:
        return [result async for result in results]


def _characters(item: Sized | InputError) -> int:
    return 0 if isinstance(item, InputError) else item.characters


async def _score_batch(
    batch: Sequence[Item | InputError], score: Scorer[Item, Value]
) -> list[Value | InputError]:
    items = [item for item in batch if not isinstance(item, InputError)]
    results = iter(await _isolating(items, score) if items else [])
    return [item if isinstance(item, InputError) else next(results) for item in batch]


async def _isolating(items: list[Item], score: Scorer[Item, Value]) -> list[Value | InputError]:
    try:
        return [*await score(items)]
    except InputError as error:
        if len(items) == 1:
            return [error]
    alone = await all_of((_isolating([item], score) for item in items), len(items))
    return [result for [result] in alone]
