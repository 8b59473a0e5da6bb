"""Which adapters a replica holds: all that its jobs use, and a few that were used last."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch

from logprobe_workers.engine.runners.runner import AdapterHolder
from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.errors import RequestError


@dataclass
class _Resident:
    number: int  # never used again, so that a late drop cannot hit a new load
    loading: Future[None]
    jobs: int = 0


class Residents:
    def __init__(
        self, holder: AdapterHolder, most_idle: int, order: Callable[[Callable[[], None]], None]
    ) -> None:
        """`order` has the engine's thread do something, after all earlier orders."""
        self._holder, self._most_idle, self._order = holder, most_idle, order
        self._residents: dict[str, _Resident] = {}  # by digest, the longest unused first
        self._numbers = count(1)

    @asynccontextmanager
    async def holding(self, adapter: Adapter) -> AsyncIterator[int]:
        """Gives the number by which the runner knows it."""
        resident = self._residents.pop(adapter.digest, None)
        if resident is None or (resident.loading.done() and resident.loading.exception()):
            resident = self._load(adapter)
        self._residents[adapter.digest] = resident
        resident.jobs += 1
        try:
            if not resident.loading.done():
                await asyncio.shield(asyncio.wrap_future(resident.loading))
            resident.loading.result()
            yield resident.number
        except torch.OutOfMemoryError as error:
            self._trim(0)
            raise RequestError("The adapter does not fit in memory.", "model", 503) from error
        finally:
            resident.jobs -= 1
            self._trim(self._most_idle)

    def _load(self, adapter: Adapter) -> _Resident:
        # The thread ends with the load, and so does its OpenMP team, which would slow the engine's.
        loader, number = ThreadPoolExecutor(1), next(self._numbers)
        loading = loader.submit(self._holder.load, number, adapter)
        loader.shutdown(wait=False)
        return _Resident(number, loading)

    def _trim(self, kept: int) -> None:
        for digest, resident in reversed(list(self._residents.items())):
            if resident.jobs or not resident.loading.done():
                continue
            if kept and not resident.loading.exception():
                kept -= 1
            else:
                del self._residents[digest]
                self._order(partial(self._holder.drop, resident.number))
