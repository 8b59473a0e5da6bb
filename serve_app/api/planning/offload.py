"""Keeps one large request from holding up the event loop that all requests share."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")
_LARGE = 50_000


async def off_loop_if_large(values: int, work: Callable[[], Result]) -> Result:
    return await asyncio.to_thread(work) if values > _LARGE else work()
