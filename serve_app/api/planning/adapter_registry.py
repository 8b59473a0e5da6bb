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

from logprobe_workers.messages.adapters import Adapter, ByteStore, MemoryStore
from logprobe_workers.messages.errors import RequestError
from serve_app.api.planning.adapter_files import AdapterFiles


@dataclass(frozen=True)
class RegisteredAdapter:
    name: str
    created: int
    adapter: Adapter


class AdapterRegistry:
    def __init__(
        self,
        store: ByteStore | None = None,
        scope: str = "",
        used_by_peers: Callable[[], Awaitable[list[list[str]]]] | None = None,
        lineage: str = "",
    ) -> None:
        """An update that changes the base gives it another `scope`, within the same `lineage`."""
        self._scope, self._scopes = scope, f"{lineage or scope}/scopes/"
        self._is_open = self._needs_cleanup = False
        self._store, self._used_by_peers = store or MemoryStore(), used_by_peers
        self._names, self._weights, self._settled, self._configured = (
            f"{scope}/{kind}/" for kind in ("names", "weights", "settled", "stocked")
        )
        self._in_use: WeakValueDictionary[str, Adapter] = WeakValueDictionary()

    @property
    def in_use(self) -> list[str]:
        """The keys of the adapters that this process's requests still hold, and its scope."""
        return [*self._in_use, self._scope]

    async def open(self) -> None:
        """Makes this scope the latest, so that the adapters of earlier ones can be deleted."""
        await asyncio.to_thread(self._register)
        self._needs_cleanup = True

    async def has_configured(self) -> bool:
        """Whether the adapters of `lora_modules` have been loaded into this scope."""
        return await asyncio.to_thread(self._store.read, self._configured) is not None

    async def mark_configured(self) -> None:
        await asyncio.to_thread(self._store.write, self._configured, b"stocked")

    async def find(self, name: str) -> RegisteredAdapter | None:
        if self._needs_cleanup:  # only now is it certain that the update has succeeded
            self._needs_cleanup = False
            await self._clean_up()
        record = await asyncio.to_thread(self._store.read, self._names + name)
        if record is None:
            return None
        created, facts = json.loads(record)
        adapter = self._in_use.setdefault(facts["key"], Adapter(**facts, store=self._store))
        return RegisteredAdapter(name, created, adapter)

    async def all(self) -> list[RegisteredAdapter]:
        keys = await asyncio.to_thread(self._store.keys, self._names)
        found = [await self.find(key.removeprefix(self._names)) for key in sorted(keys)]
        return [registered for registered in found if registered is not None]

    async def put(
        self,
        name: str,
        files: AdapterFiles,
        replaces: bool,
        prepare: Callable[[Adapter], Awaitable[None]],
        most: int | None = None,
    ) -> None:
        """Stores an adapter, and gives it the name once `prepare` has found that the engines can
        use it. A new name is refused if that would make more than the `most`."""
        await asyncio.to_thread(self._check_count, name, most)
        await self._clean_up()
        digest = await asyncio.to_thread(_digest, files)
        facts: dict[str, Any] = {"digest": digest, "size": len(files.weights)}
        facts["key"] = self._weights + uuid.uuid4().hex
        adapter = Adapter(**facts, store=self._store)
        try:
            await asyncio.to_thread(adapter.write, files.config, files.weights)
            await prepare(adapter)
        except BaseException:
            await asyncio.to_thread(self._settle, adapter.key)
            raise
        await asyncio.to_thread(self._name, name, facts, replaces, most)

    async def remove(self, name: str) -> bool:
        was_there = await asyncio.to_thread(self._store.delete, self._names + name)
        await self._clean_up()
        return was_there

    def _check_count(self, name: str, most: int | None) -> None:
        names = self._store.keys(self._names)
        if most is not None and len(names) >= most and self._names + name not in names:
            raise _too_many(most)

    def _name(self, name: str, facts: dict[str, Any], replaces: bool, most: int | None) -> None:
        record = json.dumps([int(time.time()), facts]).encode()
        try:
            is_new = self._store.write(self._names + name, record, replaces)
            if not (is_new or replaces):
                raise already_loaded(name)
            # Another load may have taken the last place meanwhile.
            if is_new and most is not None and len(self._store.keys(self._names)) > most:
                self._store.delete(self._names + name)
                raise _too_many(most)
        finally:
            self._settle(facts["key"])

    def _settle(self, key: str) -> None:
        """Marks weights whose load has ended: if they have no name now, they will never get one."""
        self._store.write(self._settled + key, b"settled")

    def _numbered_scopes(self) -> dict[str, int]:
        return {
            key.removeprefix(self._scopes): int(self._store.read(key) or 0)
            for key in self._store.keys(self._scopes)
        }

    def _register(self) -> None:
        latest = max(self._numbered_scopes().values(), default=0)
        self._store.write(self._scopes + self._scope, str(latest + 1).encode())
        self._is_open = True

    def _earlier_scopes(self) -> set[str]:
        numbers = self._numbered_scopes() if self._is_open else {}
        return {scope for scope, n in numbers.items() if n < numbers.get(self._scope, 0)}

    def _unnamed(self) -> set[str]:
        # In this order, or a load that ends in between would seem to have no name.
        settled = {key.removeprefix(self._settled) for key in self._store.keys(self._settled)}
        records = filter(None, map(self._store.read, self._store.keys(self._names)))
        return settled - {json.loads(record)[1]["key"] for record in records}

    async def _clean_up(self) -> None:
        """Deletes the weights that have no name, and the earlier scopes, if nobody uses them."""
        markers = dict.fromkeys(await asyncio.to_thread(self._unnamed), self._settled)
        markers |= dict.fromkeys(await asyncio.to_thread(self._earlier_scopes), self._scopes)
        if markers:
            peers = await self._used_by_peers() if self._used_by_peers else []
            for key in markers.keys() - set(self.in_use).union(*peers):
                await asyncio.to_thread(self._delete, key, markers[key] + key)

    def _delete(self, key: str, marker: str) -> None:
        for part in (*self._store.keys(f"{key}/"), marker):
            self._store.delete(part)


def _too_many(most: int) -> RequestError:
    message = f"The model has the limit of {most} adapters; unload one, or raise --max-loras."
    return RequestError(message, "lora_name")


def already_loaded(name: str) -> RequestError:
    return RequestError(
        f"An adapter named {name!r} is loaded; set `load_inplace` to replace it.", "lora_name"
    )


def _digest(files: AdapterFiles) -> str:
    digest = hashlib.sha256(files.config.identity.encode())
    digest.update(files.weights)
    return digest.hexdigest()
