"""Keeps an engine at the newest state of its model's weights, and runs the commands about them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.scheduling.commit import Progress
from logprobe_workers.engine.scheduling.tasks import Task
from logprobe_workers.engine.updates.updater import Updater
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.identity import model_changed
from logprobe_workers.messages.weights import (
    FlushCache,
    Follow,
    JobWeights,
    JoinGroup,
    LiveState,
    Stage,
    WeightLog,
    WeightsCommand,
    weights_changed,
)

_POLL_SECONDS = 0.02  # of a call that waits
_WATCH_SECONDS = 0.5  # of a paused engine, which may not be told of the end


class Versions:
    def __init__(
        self,
        core: EngineCore,
        updater: Updater | None,
        between_steps: Callable[[Callable[[], None]], Future[None]],
        deliver: Callable[[dict[Task, Progress]], None],
    ) -> None:
        """`between_steps` has the engine's thread run a function, and `deliver` tells clients of
        their tasks' progress. Without an `updater` the weights are the checkpoint's for good."""
        self._core, self._updater = core, updater
        self._between_steps, self._deliver = between_steps, deliver
        self._state, self._scope = LiveState(), ""  # what the engine has taken up, and from where
        self._watching: asyncio.Task[None] | None = None

    @property
    def holds_steps(self) -> bool:
        return self._state.pause == "keep"

    async def catch_up(self, weights: JobWeights | None) -> None:
        """Waits until the engine has a job's state or a later one, and is not paused."""
        if weights is None:
            if self._state.version.number:
                raise model_changed()
            return
        self._check_log(weights.log)
        while self._state.number < weights.state or self._state.pause is not None:
            await self._follow(weights.log)
            await asyncio.sleep(0 if self._state.pause is None else _POLL_SECONDS)

    def add(self, task: Task) -> None:
        """Adds a task, on the engine's thread. One that only scores runs on no other weights than
        its request's other jobs."""
        if task.version not in (None, self._state.version):
            if not task.generates:
                self._deliver({task: Progress(error=weights_changed(), done=True)})
                return
            task.version = self._state.version
        self._core.add(task)

    async def command(self, command: WeightsCommand) -> Any:
        """Runs a command. Only `Stage` has an answer."""
        if (updater := self._updater) is None:
            raise model_changed()
        match command:
            case Stage():
                return await _on_own_thread(partial(updater.stage, command))
            case Follow():
                await self._follow(command.log)
                while self._state.pause in ("abort", "wait") and self._core.has_work:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
            case FlushCache():
                await asyncio.wrap_future(self._between_steps(self._flush_cache))
            case _:
                if isinstance(command, JoinGroup):
                    updater.check()
                await _on_own_thread(partial(updater.rank.run_in_group, command))
        return None

    def _check_log(self, log: WeightLog) -> None:
        """Refuses another build's ingress, whose versions are not this engine's."""
        self._scope = self._scope or log.scope
        if self._updater is None or log.scope != self._scope:
            raise model_changed()

    async def _follow(self, log: WeightLog) -> None:
        self._check_log(log)
        state = await asyncio.to_thread(log.newest, self._state)
        try:
            await asyncio.wrap_future(self._between_steps(partial(self._take_up, log, state)))
        finally:  # also if the caller has hung up before the thread took the state up
            is_paused = state.pause or self._state.pause
            if is_paused and (self._watching is None or self._watching.done()):
                self._watching = asyncio.create_task(self._watch(log))

    async def _watch(self, log: WeightLog) -> None:
        """Looks for the end of a pause. A replica that is draining gets no command and no job."""
        with suppress(RequestError):  # the engine has stopped
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                await self._follow(log)
                if self._state.pause is None:
                    return

    def _take_up(self, log: WeightLog, state: LiveState) -> None:
        assert self._updater is not None
        if state.number <= self._state.number:
            return
        self._deliver(self._core.settle())
        if state.version != self._state.version:
            state = self._updater.write(log, state)
            self._deliver(self._core.switch_to(state.version))
        if state.pause == "abort":
            self._core.abort_generations()
        self._state = state

    def _flush_cache(self) -> None:
        progress = self._core.settle()
        self._core.flush_cache()
        self._deliver(progress)


async def _on_own_thread(work: Callable[[], Any]) -> Any:
    """Runs `work` on a thread that ends with it, as does its OpenMP team, which would slow the
    engine's."""
    thread = ThreadPoolExecutor(1)
    result = thread.submit(work)
    thread.shutdown(wait=False)
    return await asyncio.wrap_future(result)
