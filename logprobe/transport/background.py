"""A connection on a thread with an event loop of its own, so that callers need none, and may be
inside one."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from logprobe.errors import LogprobeError
from logprobe.transport.connection import Connection

Value = TypeVar("Value")
Work = Callable[[], Coroutine[Any, Any, Value]]

_TICK_SECONDS = 0.1


class Background:
    def __init__(self, opening: AbstractAsyncContextManager[Connection]) -> None:
        self._process = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._is_closed = False
        opened: Future[Connection] = Future()
        self._thread = threading.Thread(
            target=self._serve, args=(opening, opened), name="logprobe", daemon=True
        )
        self._thread.start()
        try:
            self.connection = opened.result()
        except KeyboardInterrupt:
            self._loop.call_soon_threadsafe(self._stop.set)
            raise

    def run(
        self,
        work: Work[Value],
        on_tick: Callable[[], object] = lambda: None,
    ) -> Value:
        """`on_tick` is called on the caller's thread, whose output a notebook puts in its cell."""
        if self._process != os.getpid():
            raise LogprobeError("A model does not survive a fork; connect in each process.")
        if self._is_closed:
            raise LogprobeError("The model is closed.")
        # Ctrl+C can come when the work has begun and its future has not been returned yet.
        abandoned: Future[None] = Future()
        try:
            future = asyncio.run_coroutine_threadsafe(_until(abandoned, work), self._loop)
            while not future.done():
                wait([future], _TICK_SECONDS)
                on_tick()
        except BaseException:
            abandoned.set_result(None)
            raise
        if future.cancelled():
            raise LogprobeError("The model is closed.")
        return future.result()

    def close(self) -> None:
        if self._is_closed or self._process != os.getpid():
            return
        self._is_closed = True
        self._loop.call_soon_threadsafe(self._stop.set)
        # The garbage collector may call this on any thread, also one that closing waits for.
        if threading.current_thread() is threading.main_thread():
            self._thread.join()

    def _serve(
        self, opening: AbstractAsyncContextManager[Connection], opened: Future[Connection]
    ) -> None:
        async def hold() -> None:
            try:
                async with opening as connection:
                    opened.set_result(connection)
                    await self._stop.wait()
            except Exception as error:
                if opened.done():
                    raise
                opened.set_exception(error)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(hold())


async def _until(abandoned: Future[None], work: Work[Value]) -> Value:
    task = asyncio.create_task(work())
    asyncio.wrap_future(abandoned).add_done_callback(lambda _: task.cancel())
    return await task
