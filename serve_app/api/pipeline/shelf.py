"""One base model's adapters, by name.

Names and weights lie in the store, and nothing is remembered here. So all ingress replicas agree
at every moment, and an engine that starts later gets the bytes that were loaded, whatever has
become of the files.
"""

import asyncio
import hashlib
import json
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from serve_app.api.pipeline.adapter_files import AdapterFiles
from workers.messages.adapters import Adapter, ByteStore, MemoryStore
from workers.messages.errors import RequestError


@dataclass(frozen=True)
class Shelved:
    name: str
    created: int
    adapter: Adapter


class Shelf:
    def __init__(
        self,
        store: ByteStore | None = None,
        scope: str = "",
        used_by_peers: Callable[[], Awaitable[list[list[str]]]] | None = None,
    ) -> None:
        self._store, self._used_by_peers = store or MemoryStore(), used_by_peers
        self._names, self._weights, self._retired, self._stocked = (
            f"{scope}/{kind}/" for kind in ("names", "weights", "retired", "stocked")
        )
        self._lent: WeakValueDictionary[str, Adapter] = WeakValueDictionary()

    @property
    def in_use(self) -> list[str]:
        """The keys of the adapters that this process's requests still hold."""
        return list(self._lent)

    async def is_stocked(self) -> bool:
        return await asyncio.to_thread(self._store.read, self._stocked) is not None

    async def mark_stocked(self) -> None:
        await asyncio.to_thread(self._store.write, self._stocked, b"stocked")

    async def find(self, name: str) -> Shelved | None:
        record = await asyncio.to_thread(self._store.read, self._names + name)
        if record is None:
            return None
        created, facts = json.loads(record)
        adapter = self._lent.setdefault(facts["key"], Adapter(**facts, store=self._store))
        return Shelved(name, created, adapter)

    async def all(self) -> list[Shelved]:
        keys = await asyncio.to_thread(self._store.keys, self._names)
        found = [await self.find(key.removeprefix(self._names)) for key in sorted(keys)]
        return [shelved for shelved in found if shelved is not None]

    async def put(
        self,
        name: str,
        files: AdapterFiles,
        replaces: bool,
        prepare: Callable[[Adapter], Awaitable[None]],
    ) -> None:
        """The name changes last, once `prepare` has found that the engines can use the weights."""
        await self._sweep()
        digest = await asyncio.to_thread(_digest, files)
        facts: dict[str, Any] = {"digest": digest, "rank": files.rank, "scale": files.scale}
        facts |= {"size": len(files.weights), "key": self._weights + uuid.uuid4().hex}
        adapter = Adapter(**facts, store=self._store)
        try:
            await asyncio.to_thread(adapter.write_weights, files.weights)
            await prepare(adapter)
        except BaseException:
            await asyncio.to_thread(self._retire, adapter.key)
            raise
        if not await asyncio.to_thread(self._name, name, facts, replaces):
            raise already_loaded(name)

    async def remove(self, name: str) -> bool:
        await self._sweep()
        if (key := await asyncio.to_thread(self._key_of, name)) is None:
            return False
        was_there = await asyncio.to_thread(self._store.delete, self._names + name)
        await asyncio.to_thread(self._retire, key)
        return was_there

    def _name(self, name: str, facts: dict[str, Any], replaces: bool) -> bool:
        earlier, record = self._key_of(name), json.dumps([int(time.time()), facts]).encode()
        holds = self._store.write(self._names + name, record, replaces) or replaces
        if (unnamed := earlier if holds else facts["key"]) is not None:
            self._retire(unnamed)
        return holds

    def _key_of(self, name: str) -> str | None:
        record = self._store.read(self._names + name)
        return None if record is None else str(json.loads(record)[1]["key"])

    def _retire(self, key: str) -> None:
        self._store.write(self._retired + key, b"retired")

    async def _sweep(self) -> None:
        """Delete the weights that have lost their name, and that no request could still need."""
        if markers := await asyncio.to_thread(self._store.keys, self._retired):
            peers = await self._used_by_peers() if self._used_by_peers else []
            used = set(self.in_use).union(*peers)
            for key in {marker.removeprefix(self._retired) for marker in markers} - used:
                await asyncio.to_thread(self._delete, key)

    def _delete(self, key: str) -> None:
        for part in (*self._store.keys(f"{key}/"), self._retired + key):
            self._store.delete(part)


def already_loaded(name: str) -> RequestError:
    return RequestError(
        f"An adapter named {name!r} is loaded; set `load_inplace` to replace it.", "lora_name"
    )


def _digest(files: AdapterFiles) -> str:
    digest = hashlib.sha256(repr((files.rank, files.scale)).encode())
    digest.update(files.weights)
    return digest.hexdigest()
