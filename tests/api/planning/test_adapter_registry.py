"""Loads that overlap, as from several ingress replicas."""

import asyncio
import threading

from logprobe_workers.messages.adapter_config import AdapterConfig
from logprobe_workers.messages.adapters import MemoryStore
from logprobe_workers.messages.errors import RequestError
from serve_app.api.planning.adapter_files import AdapterFiles
from serve_app.api.planning.adapter_registry import AdapterRegistry

FILES = AdapterFiles(AdapterConfig(1, 1.0), b"weights")


class LockstepStore(MemoryStore):
    """Two loads write their names at the same moment."""

    def __init__(self):
        super().__init__()
        self._both = threading.Barrier(2, timeout=60)

    def write(self, key, value, overwrite=True):
        if "/names/" in key:
            self._both.wait()
        return super().write(key, value, overwrite)


async def put(registry, name, most=None):
    await registry.put(name, FILES, True, lambda _: asyncio.sleep(0), most)


def test_two_replacements_at_once_leave_no_weights_behind():
    async def scenario():
        store = LockstepStore()
        await asyncio.gather(put(AdapterRegistry(store), "a"), put(AdapterRegistry(store), "a"))
        assert (await AdapterRegistry(store).find("a")).adapter.read()[1] == FILES.weights
        assert await AdapterRegistry(store).remove("a")
        assert store.keys("") == []

    asyncio.run(scenario())


def test_two_loads_at_once_do_not_both_take_the_last_place():
    async def scenario():
        registry = AdapterRegistry(LockstepStore())
        loads = (put(registry, name, most=1) for name in "ab")
        outcomes = await asyncio.gather(*loads, return_exceptions=True)
        refused = sum(isinstance(outcome, RequestError) for outcome in outcomes)
        assert len(await registry.all()) == 2 - refused <= 1

    asyncio.run(scenario())


def test_an_update_s_first_request_deletes_the_earlier_base_s_adapters():
    async def scenario():
        async def peers():
            return [own.in_use for own in running]

        store = MemoryStore()
        old, new = (AdapterRegistry(store, scope, peers, "model") for scope in ("old", "new"))
        other, running = AdapterRegistry(store, "other", lineage="other model"), [old]
        for registry in (old, other, new):
            await put(registry, "a")
            await registry.open()
        assert all([await registry.find("a") for registry in (old, new, old)])
        running = []
        later = AdapterRegistry(store, "new", peers, "model")
        await later.open()
        assert store.keys("old/")
        assert await later.find("a")
        assert store.keys("old/") == []
        assert await other.find("a")

    asyncio.run(scenario())
