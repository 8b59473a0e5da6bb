"""One model's versions and pauses, as an ingress changes and reads them.

All of it lies in the store, so every ingress replica agrees at every moment.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, Protocol

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.identity import digest_of
from logprobe_workers.messages.weights import (
    Broadcasts,
    Buckets,
    FlushCache,
    Follow,
    JobWeights,
    JoinGroup,
    LeaveGroup,
    LiveState,
    PauseMode,
    Source,
    Stage,
    StoredTensor,
    WeightLog,
    WeightsCommand,
    WeightVersion,
    update_error,
)

_PAUSED_POLL_SECONDS = 0.02


class Replicas(Protocol):
    """The way to a model's engines. Either method raises a replica's `RequestError`."""

    async def command_one(self, command: WeightsCommand) -> Any:
        """Has one replica run a command, and waits for one if there is none."""

    async def command_all(self, command: WeightsCommand) -> list[Any]:
        """Has the running replicas run a command. Returns the answers that are not None."""


class WeightRegistry:
    def __init__(
        self, log: WeightLog, replicas: Replicas, timeout: float, keeps_tensors: bool = True
    ) -> None:
        """An update that is silent for `timeout` seconds has been given up. Tensors need not be
        kept once they are written if no replica can start later."""
        self._log, self._replicas, self._store = log, replicas, log.store
        self._timeout, self._keeps_tensors = timeout, keeps_tensors
        self._open, self._buckets = f"{log.scope}/open/", f"{log.scope}/buckets/"
        self._known = LiveState()
        self._polling = asyncio.Lock()

    @property
    def was_paused(self) -> bool:
        """Whether the model was paused when this ingress last looked, as a waiting request does."""
        return self._known.pause is not None

    async def newest(self) -> LiveState:
        self._known = state = await asyncio.to_thread(self._log.newest, self._known)
        return state

    async def for_job(self) -> JobWeights:
        """Returns the newest weights, once the model is not paused."""
        if (state := await self.newest()).pause is not None:
            async with self._polling:  # one request asks the store, and the others queue
                while (state := await self.newest()).pause is not None:  # noqa: ASYNC110
                    await asyncio.sleep(_PAUSED_POLL_SECONDS)
        return JobWeights(self._log, state.number, state.version)

    async def pause(self, mode: PauseMode | None) -> None:
        """Pauses every replica, or with None resumes them."""
        await self._append(lambda state: replace(state, pause=mode))
        await self._replicas.command_all(Follow(self._log))

    async def flush_cache(self) -> None:
        await self._replicas.command_all(FlushCache())

    async def join_group(self, group: JoinGroup) -> None:
        await self.leave_group(group.group)
        await self._replicas.command_one(group)

    async def leave_group(self, name: str) -> None:
        await self._replicas.command_all(LeaveGroup(name))

    async def update(
        self, source: Source, name: str | None, config: dict[str, Any] | None = None
    ) -> WeightVersion:
        """Makes a new version, with that name or its number, and has the replicas take it up."""
        async with self._in_progress(update := uuid.uuid4().hex):
            return await self._commit(Stage(self._log, update, source, config), name)

    async def put_bucket(self, update: str, number: int, content: bytes) -> None:
        def put() -> None:
            self._mark_open(update)
            if number == 0:
                self._clean_up()
            self._log.write(f"{update}/bucket-{number}", content)
            self._store.write(self._bucket_key(update, number), str(len(content)).encode())

        await asyncio.to_thread(put)

    async def update_from_buckets(
        self,
        update: str,
        count: int,
        is_checkpoint: bool,
        name: str | None,
        config: dict[str, Any] | None,
    ) -> WeightVersion:
        def sizes() -> dict[str, int]:
            found = [self._store.read(self._bucket_key(update, at)) for at in range(count)]
            if None in found:
                raise update_error(f"bucket {found.index(None)} has not come", "buckets")
            if self._store.read(self._bucket_key(update, count)) is not None:
                raise invalid("buckets", f"is {count}, but more have come")
            return {f"{update}/bucket-{at}": int(size or 0) for at, size in enumerate(found)}

        state, first = await self.newest(), self._bucket_key(update, 0)
        if state.update == update and await asyncio.to_thread(self._store.read, first) is None:
            return state.version  # no new bucket has come, so the first answer was lost
        # Its tensors get keys of their own, in case a client uses an id twice.
        async with self._in_progress(update), self._in_progress(staged := uuid.uuid4().hex):
            buckets = Buckets(await asyncio.to_thread(sizes), is_checkpoint)
            return await self._commit(Stage(self._log, staged, buckets, config), name, update)

    async def _commit(self, command: Stage, name: str | None, upload: str = "") -> WeightVersion:
        staged = await self._stage(command)

        def with_update(state: LiveState) -> LiveState:
            tensors, number = state.tensors | staged, state.version.number + 1
            digest = digest_of(*sorted((key, tensor.digest) for key, tensor in tensors.items()))
            version = WeightVersion(number, str(number) if name is None else name, digest)
            return replace(state, version=version, update=upload, tensors=tensors)

        async def take_effect() -> WeightVersion:
            if upload:  # its buckets are spent
                await asyncio.to_thread(self._store.delete, self._bucket_key(upload, 0))
            state = await self._append(with_update)
            await self._replicas.command_all(Follow(self._log))
            return state.version

        try:
            return await asyncio.shield(effect := asyncio.ensure_future(take_effect()))
        finally:  # after a hang-up too, its tensors must stay until it is known whether they count
            await asyncio.wait([effect])

    async def _stage(self, command: Stage) -> dict[str, StoredTensor]:
        if not isinstance(command.source, Broadcasts):
            staged = await self._replicas.command_one(command)
        elif answers := await self._replicas.command_all(command):
            staged = answers[0]
        else:
            reason = f"no replica is in the group {command.source.group!r}; set it up again"
            raise update_error(reason, "group_name")
        return dict(staged)

    async def _append(self, change: Callable[[LiveState], LiveState]) -> LiveState:
        while True:
            last = await self.newest()
            state = replace(change(last), number=last.number + 1)
            if await asyncio.to_thread(self._log.append, state):
                return state

    @asynccontextmanager
    async def _in_progress(self, update: str) -> AsyncIterator[None]:
        """A context that keeps an update's contents. Its end frees all that no version needs."""

        def close() -> None:
            self._store.delete(self._open + update)
            self._clean_up()

        await asyncio.to_thread(self._mark_open, update)
        try:
            yield
        finally:
            await asyncio.to_thread(close)

    def _bucket_key(self, update: str, number: int) -> str:
        """The key of a bucket's size, which is there once all of the bucket is."""
        return f"{self._buckets}{update}/{number}"

    def _mark_open(self, update: str) -> None:
        self._store.write(self._open + update, repr(time.time()).encode())

    def _clean_up(self) -> None:
        # In this order, or the tensors of an update that begins or ends meanwhile would be lost.
        keys = {prefix: self._store.keys(prefix) for prefix in (self._log.contents, self._buckets)}
        needed = set()
        for marker in self._store.keys(self._open):
            if time.time() - float(self._store.read(marker) or 0) <= self._timeout:
                needed.add(marker.removeprefix(self._open))
            else:
                self._store.delete(marker)
        if self._keeps_tensors:
            needed |= {tensor.key for tensor in self._log.newest(self._known).tensors.values()}
        for prefix, found in keys.items():
            for key in found:
                path = key.removeprefix(prefix)  # the update, perhaps a name, and a number
                if needed.isdisjoint([path.partition("/")[0], path.rpartition("/")[0]]):
                    self._store.delete(key)
