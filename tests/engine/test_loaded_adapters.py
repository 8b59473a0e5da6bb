import asyncio
import threading

import pytest

from logprobe_workers.engine.loaded_adapters import LoadedAdapters
from logprobe_workers.messages.adapters import Adapter, MemoryStore, adapter_error
from logprobe_workers.messages.errors import RequestError


class Loader:
    def __init__(self):
        self.held, self.loads, self.may_load = {}, 0, threading.Event()
        self.may_load.set()

    def load(self, number, adapter):
        self.loads += 1
        self.may_load.wait(60)
        if adapter.digest == "bad":
            raise adapter_error("it is bad")
        self.held[number] = adapter.digest

    def drop(self, number):
        self.held.pop(number, None)


async def use(adapters, digest):
    async with adapters.use(named(digest)):
        pass


def named(digest):
    return Adapter(digest, 0, "", MemoryStore())


def test_those_in_use_stay_and_so_do_the_latest_idle_ones():
    async def scenario():
        adapters = LoadedAdapters(loader := Loader(), 2, lambda order: order())
        async with adapters.use(named("busy")):
            for digest in ("a", "b", "a", "c"):
                await use(adapters, digest)
            for _ in range(2):
                with pytest.raises(RequestError):
                    await use(adapters, "bad")
            assert set(loader.held.values()) == {"busy", "a", "c"}
        assert loader.loads == 6

    asyncio.run(scenario())


def test_a_load_serves_all_who_wait_for_it_even_if_the_first_leaves():
    async def scenario():
        adapters = LoadedAdapters(loader := Loader(), 0, lambda order: order())
        loader.may_load.clear()
        first, second = (asyncio.create_task(use(adapters, "a")) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        loader.may_load.set()
        await second
        assert (loader.loads, loader.held) == (1, {})

    asyncio.run(scenario())
