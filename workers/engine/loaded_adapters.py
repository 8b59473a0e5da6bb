"""The LoRA adapters that a replica keeps loaded: all that its jobs use, and a few idle ones."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch

from logprobe_workers.engine.runners.runner import AdapterLoader
from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.errors import RequestError


@dataclass
class _Entry:
    number: int  # never used again, so that a late drop cannot hit a new load
    loading: Future[None]
    jobs: int = 0


class LoadedAdapters:
    def __init__(
        self, loader: AdapterLoader, max_idle: int, submit: Callable[[Callable[[], None]], None]
    ) -> None:
        """`submit` has the engine's thread run a function, after all that were submitted before."""
        self._loader, self._max_idle, self._submit = loader, max_idle, submit
        self._entries: dict[str, _Entry] = {}  # by digest, least recently used first
        self._numbers = count(1)

    @asynccontextmanager
    async def use(self, adapter: Adapter) -> AsyncIterator[int]:
        """Load the adapter if need be, and keep it meanwhile. Gives its number in the runner."""
        entry = self._entries.pop(adapter.digest, None)
        if entry is None or (entry.loading.done() and entry.loading.exception()):
            entry = self._load(adapter)
        self._entries[adapter.digest] = entry
        entry.jobs += 1
        try:
            if not entry.loading.done():
                await asyncio.shield(asyncio.wrap_future(entry.loading))
            entry.loading.result()
            yield entry.number
        except torch.OutOfMemoryError as error:
            self._evict_idle(0)
            raise RequestError("The adapter does not fit in memory.", "model", 503) from error
        finally:
            entry.jobs -= 1
            self._evict_idle(self._max_idle)

    def _load(self, adapter: Adapter) -> _Entry:
        # The thread ends with the load, and so does its OpenMP team, which would slow the engine's.
        thread, number = ThreadPoolExecutor(1), next(self._numbers)
        loading = thread.submit(self._loader.load, number, adapter)
        thread.shutdown(wait=False)
        return _Entry(number, loading)

    def _evict_idle(self, kept: int) -> None:
        for digest, entry in reversed(list(self._entries.items())):
            if entry.jobs or not entry.loading.done():
                continue
            if kept and not entry.loading.exception():
                kept -= 1
            else:
                del self._entries[digest]
                self._submit(partial(self._loader.drop, entry.number))
