"""Holds a connection on a thread with its own event loop, so that callers need no loop and may be
inside another."""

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
    def __init__(self, connecting: AbstractAsyncContextManager[Connection]) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._is_closed = False
        connected: Future[Connection] = Future()
        self._thread = threading.Thread(
            target=self._run_loop, args=(connecting, connected), name="logprobe", daemon=True
        )
        self._thread.start()
        try:
            self.connection = connected.result()
        except KeyboardInterrupt:
            self._loop.call_soon_threadsafe(self._stop.set)
            raise

    def run(
        self,
        work: Work[Value],
        on_tick: Callable[[], object] = lambda: None,
    ) -> Value:
        """Runs `work` on the loop and returns its result. `on_tick` is called regularly on the
        caller's thread, since a notebook shows only that thread's output in the cell."""
        if self._pid != os.getpid():
            raise LogprobeError("A model does not survive a fork; connect in each process.")
        if self._is_closed:
            raise LogprobeError("The model is closed.")
        # Ctrl+C can come when the work has begun and its future has not been returned yet.
        abandoned: Future[None] = Future()
        try:
            future = asyncio.run_coroutine_threadsafe(_run_until(abandoned, work), self._loop)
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
        if self._is_closed or self._pid != os.getpid():
            return
        self._is_closed = True
        self._loop.call_soon_threadsafe(self._stop.set)
        # The garbage collector may call this on any thread, including one that the loop waits for.
        if threading.current_thread() is threading.main_thread():
            self._thread.join()

    def _run_loop(
        self, connecting: AbstractAsyncContextManager[Connection], connected: Future[Connection]
    ) -> None:
        async def hold() -> None:
            try:
                async with connecting as connection:
                    connected.set_result(connection)
                    await self._stop.wait()
            except Exception as error:
                if connected.done():
                    raise
                connected.set_exception(error)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(hold())


async def _run_until(abandoned: Future[None], work: Work[Value]) -> Value:
    task = asyncio.create_task(work())
    asyncio.wrap_future(abandoned).add_done_callback(lambda _: task.cancel())
    return await task
