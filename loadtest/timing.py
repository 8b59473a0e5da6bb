"""Clocks for the benchmarks."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """Returns the work's result, and the seconds that it took."""
    began = time.perf_counter()
    return work(), time.perf_counter() - began


async def slowest_until(
    done: asyncio.Future[Any], request: Callable[[], Awaitable[object]], pause: float
) -> float:
    """Repeats a small request while other work runs, and returns its longest time in seconds."""
    slowest = 0.0
    while True:
        began = time.perf_counter()
        await request()
        slowest = max(slowest, time.perf_counter() - began)
        if (await asyncio.wait([done], timeout=pause))[0]:
            return slowest
