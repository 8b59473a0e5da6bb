"""The engine deployment."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from logprobe_workers.deployments.imports import lasting_imports
from logprobe_workers.deployments.pinning import ENGINE, WINDOW, Pins, load_pinned, pin, pin_window
from logprobe_workers.deployments.pixels import Fetch, PixelLoader
from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.errors import ENGINE_UNAVAILABLE, RequestError, engine_stopped
from logprobe_workers.messages.identity import model_changed
from logprobe_workers.messages.jobs import Job
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.messages.reports import EngineInfo, ReplicaState, Report
from logprobe_workers.messages.weights import WeightsCommand

if TYPE_CHECKING:
    from logprobe_workers.engine.loop import Engine


class EngineReplica:
    def __init__(
        self,
        options: ModelOptions,
        step_timeout: float = 300,
        pins: Pins | None = None,
        fetch_pixels: Fetch | None = None,
    ) -> None:
        """Without `fetch_pixels`, a job's images must come with their inputs."""
        self._pixels = fetch_pixels and PixelLoader(fetch_pixels)
        self._pins = pins or Pins()
        # OpenMP keeps a team of threads for each thread that has used it, and a second team
        # slows the engine's own. This one ends with its thread.
        with ThreadPoolExecutor(1) as loader:
            loading = loader.submit(load_pinned, _load, options, self._pins, weights=True)
            self._engine, files = loading.result()
        window = pin_window(self._engine.info.window, options, self._pins)
        self._info = replace(self._engine.info, window=window)
        self._identity = self._info.identity
        self._pinned = files | {WINDOW: str(window), ENGINE: self._identity}
        pin(self._pinned, options, self._pins)
        self._step_timeout = step_timeout
        self._failure: str | None = None
        self._waits: set[asyncio.Timeout] = set()
        self._was_used = False

    async def reconfigure(self, update: tuple[str, float]) -> None:
        """Pins this replica's files in the new build, when an update keeps the replica."""
        scope, self._step_timeout = update
        replace(self._pins, scope=scope).hold(self._pinned)

    async def can_answer(self) -> bool:
        return not self._has_failed()

    async def describe(self, expected: str | None = None) -> EngineInfo | RequestError:
        return self._info if expected in (None, self._identity) else model_changed()

    async def state(self) -> ReplicaState:
        import ray
        from ray import serve

        context = ray.get_runtime_context()
        return ReplicaState(
            serve.get_replica_context().replica_id.unique_id,
            context.get_node_id(),
            ",".join(context.get_accelerator_ids().get("GPU", [])),
            os.getpid(),
            self._engine.stats,
        )

    async def prepare(self, adapter: Adapter, expected: str | None = None) -> RequestError | None:
        if expected not in (None, self._identity):
            return model_changed()
        try:
            await self._engine.prepare(adapter)
        except RequestError as error:
            return error
        return None

    async def command(self, command: WeightsCommand, expected: str | None = None) -> Any:
        """Returns the answer to a command about the weights, or its error."""
        self._was_used = True
        if expected not in (None, self._identity):
            return model_changed()
        try:
            return await self._unless_failed(partial(self._engine.command, command))
        except RequestError as error:
            return error

    async def run(
        self, job: Job, expected: str | None = None, hint: None = None
    ) -> AsyncIterator[list[Report] | RequestError]:
        """Yields a job's reports or its error. `hint` is for the router, and arrives as None."""
        self._was_used = True
        if expected not in (None, self._identity):
            yield model_changed()
            return
        if self._has_failed():
            yield RequestError("The engine is being replaced.", None, 503, ENGINE_UNAVAILABLE)
            return
        run = self._engine.run
        try:
            async with aclosing(
                self._pixels.run(job, run) if self._pixels else run(job)
            ) as batches:
                following = partial(anext, batches, None)
                while (reports := await self._unless_failed(following)) is not None:
                    yield reports
        except RequestError as error:
            yield error

    async def check_health(self) -> None:
        if self._has_failed():
            raise RuntimeError(self._failure)

    async def record_autoscaling_stats(self) -> dict[str, int]:
        # Short requests fall between samples, and a model in use must not be scaled to zero.
        was_used, self._was_used = self._was_used, False
        return {"backlog_tokens": self._engine.stats.backlog_tokens, "was_used": int(was_used)}

    async def _unless_failed(self, work: Callable[[], Awaitable[Any]]) -> Any:
        if self._failure is None:
            try:
                async with asyncio.timeout(None) as wait:
                    self._waits.add(wait)
                    return await work()
            except TimeoutError:
                pass
            finally:
                self._waits.discard(wait)
        raise engine_stopped()

    def _has_failed(self) -> bool:
        """Checks the engine. A failure is final, and aborts the jobs that a stuck thread holds."""
        if self._failure is None:
            try:
                self._engine.check_health(self._step_timeout)
            except RuntimeError as error:
                self._failure = str(error)
                for wait in self._waits:
                    wait.reschedule(0)
        return self._failure is not None


def _load(options: ModelOptions) -> "Engine":
    # Imported here, so that whoever only builds the graph does not load torch.
    with lasting_imports():
        if options.tensor_parallel_size > 1:
            from logprobe_workers.deployments.ranks import load_engine
        else:
            from logprobe_workers.engine.startup.loading import load_engine

    return load_engine(options)
