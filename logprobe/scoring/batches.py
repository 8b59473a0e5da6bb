"""Scores items in concurrent batches, and returns the results in the items' order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Protocol, TypeVar

from more_itertools import constrained_batches

from logprobe.errors import InputError

BATCH_CHARS = 32 * 1024


class Sized(Protocol):
    @property
    def characters(self) -> int: ...


Value = TypeVar("Value")
Item = TypeVar("Item", bound=Sized)
# Returns a result for each item, or raises `InputError` if any of them is bad.
Scorer = Callable[[list[Item]], Coroutine[Any, Any, list[Value]]]


def score_in_batches(
    items: Iterable[Item | InputError], score: Scorer[Item, Value], size: int, concurrency: int
) -> AsyncGenerator[list[Value | InputError], None]:
    """Yields each batch's results. An item that is bad, or already an error, gets an error."""
    batches = constrained_batches(items, BATCH_CHARS, size, _characters, strict=False)
    # With as many waiting as running, a slow batch at the front does not leave the server idle.
    return iterate_ordered((_score_batch(batch, score) for batch in batches), 2 * concurrency)


async def iterate_ordered(
    work: Iterable[Coroutine[Any, Any, Value]], limit: int
) -> AsyncGenerator[Value, None]:
    """Yields the results of `work` in order, with at most `limit` started and not yet yielded."""
    tasks: deque[asyncio.Task[Value]] = deque()
    try:
        for coroutine in work:
            tasks.append(asyncio.create_task(coroutine))
            if len(tasks) >= limit:
                yield await tasks.popleft()
        while tasks:
            yield await tasks.popleft()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def gather_ordered(work: Iterable[Coroutine[Any, Any, Value]], limit: int) -> list[Value]:
    async with aclosing(iterate_ordered(work, limit)) as results:
        return [result async for result in results]


def _characters(item: Sized | InputError) -> int:
    return 0 if isinstance(item, InputError) else item.characters


async def _score_batch(
    batch: Sequence[Item | InputError], score: Scorer[Item, Value]
) -> list[Value | InputError]:
    items = [item for item in batch if not isinstance(item, InputError)]
    results = iter(await _score_or_split(items, score) if items else [])
    return [item if isinstance(item, InputError) else next(results) for item in batch]


async def _score_or_split(
    items: list[Item], score: Scorer[Item, Value]
) -> list[Value | InputError]:
    """Scores the items together, or one by one if that fails, to find the bad ones."""
    try:
        return [*await score(items)]
    except InputError as error:
        if len(items) == 1:
            return [error]
    alone = await gather_ordered((_score_or_split([item], score) for item in items), len(items))
    return [result for [result] in alone]
