"""The engine's own thread, and the mailboxes through which asyncio code talks to it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.grammar.compiler import GrammarCompiler
from logprobe_workers.engine.loaded_adapters import LoadedAdapters
from logprobe_workers.engine.runners.runner import AdapterLoader, Project, Runner
from logprobe_workers.engine.scheduling.choices import ChoicesTask
from logprobe_workers.engine.scheduling.commit import Progress
from logprobe_workers.engine.scheduling.tasks import GenerationTask, Task
from logprobe_workers.engine.updates.updater import Updater
from logprobe_workers.engine.versions import Versions
from logprobe_workers.engine.vision.adapters import AdapterCheck
from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.errors import RequestError, engine_stopped
from logprobe_workers.messages.jobs import ChoicesJob, Job, images_by_prompt
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.reports import EngineInfo, Report, merge_reports
from logprobe_workers.messages.weights import WeightsCommand
from logprobe_workers.text.tokens.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# A message costs CPU in three processes, as much as a step of a small model. So a stream sends at
# intervals, which grow with the number of streams. The first and the last message never wait.
_SECONDS_PER_STREAM = 0.012
_SHORTEST_WAIT, _LONGEST_WAIT = 0.02, 0.2
_MOST_UNREAD_VALUES = 1 << 16  # of a stream, beyond which it is backpressured


class _Mailbox:
    """Takes a task's progress without ever blocking the engine; the reader gets it in one piece."""

    def __init__(self, stream: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._lock = threading.Lock()
        self._unread = Progress()
        self._stream = stream
        self._unread_values = 0
        self._is_full = False
        self._last_woken = -float("inf")

    def put(self, progress: Progress) -> bool:
        """Add progress. Returns whether the mailbox was full already, so its reader is slow."""
        values = sum(map(_values_in, progress.reports)) if self._stream else 0
        with self._lock:
            self._is_full = is_full = self._unread_values > _MOST_UNREAD_VALUES
            self._unread_values += values
            self._unread.reports += progress.reports
            self._unread.error, self._unread.done = progress.error, progress.done
            unread = bool(self._unread.reports)
        now = time.monotonic()
        due = self._stream or now - self._last_woken >= _LONGEST_WAIT
        if progress.done or (unread and due):
            self._last_woken = now
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._ready.set)
        return is_full

    async def take(self) -> tuple[Progress, bool]:
        """Wait for progress. Returns all that is unread, and whether the mailbox was full."""
        await self._ready.wait()
        self._ready.clear()
        with self._lock:
            progress, self._unread = self._unread, Progress()
            was_full, self._is_full, self._unread_values = self._is_full, False, 0
        return progress, was_full


def _values_in(report: Report) -> int:
    parts = (part for part in (report.scored, report.generated) if part is not None)
    return sum([column.size for part in parts for column in part.columns.values()])


class Engine:
    def __init__(
        self,
        core: EngineCore,
        vocabulary: Vocabulary,
        grammars: GrammarCompiler,
        window: int,
        namespace: Namespace,
        info: EngineInfo,
        adapters: AdapterLoader,
        idle_adapters: int,
        updater: Updater | None = None,
    ) -> None:
        self.info = info
        self.stats = core.stats()
        self._core = core
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._window = window
        self._namespace = namespace
        # What the thread is to do between two steps; None stops it.
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._adapters = LoadedAdapters(adapters, idle_adapters, self._commands.put)
        self._adapter_check = None if core.tower is None else AdapterCheck(core.tower.family.parts)
        self._versions = Versions(core, updater, self._between_steps, self._deliver)
        self._calls: set[Future[Any]] = set()  # that wait for the thread
        self._mailboxes: dict[Task, _Mailbox] = {}
        self._step_began: float | None = None
        self._stopped = False
        self._stopping = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    async def run(self, job: Job) -> AsyncGenerator[list[Report], None]:
        """Yield the job's reports as they are ready. Closing the generator cancels the job."""
        async with AsyncExitStack() as cleanup:
            await self._versions.catch_up(job.weights)
            namespace = replace(self._namespace, salt=job.salt)
            if job.adapter is not None:
                number = await cleanup.enter_async_context(self._adapters.use(job.adapter))
                namespace = replace(namespace, adapter=job.adapter.digest, adapter_number=number)
            await self._check_images(job)
            task = await self._task(job, namespace)
            task.version = None if job.weights is None else job.weights.version
            mailbox, progress = self._submit(task), Progress()
            try:
                while not progress.done:
                    progress, was_full = await mailbox.take()
                    if was_full:
                        self._commands.put(partial(self._core.release_backpressure, task))
                    if progress.reports:
                        yield merge_reports(progress.reports)
                    if progress.error is not None:
                        raise progress.error
            finally:
                if not progress.done:
                    self._commands.put(partial(self._cancel, task))

    async def prepare(self, adapter: Adapter) -> None:
        """Load an adapter before its first job, which also shows whether it suits the model."""
        async with self._adapters.use(adapter):
            pass

    async def output_head(self, adapter: Adapter | None) -> Project:
        """The model's output head with an adapter's changes. Only `call`'s work may run it."""
        async with nullcontext(0) if adapter is None else self._adapters.use(adapter) as number:
            return await asyncio.to_thread(self.call, lambda runner: runner.output_head(number))

    async def command(self, command: WeightsCommand) -> Any:
        """Run a command about the weights. Only `Stage` has an answer."""
        return await self._versions.command(command)

    def call(self, work: Callable[[Runner], Value]) -> Value:
        """Run `work` on the engine's thread, between two steps, and wait for its result. Kernels
        share their scratch memory, so no other thread may run them. Do not `close` meanwhile."""
        result: Future[Value] = Future()

        def run() -> None:
            try:
                result.set_result(work(self._core.runner))
            except Exception as error:
                result.set_exception(error)

        self._between_steps(run).result()
        return result.result()

    def check_health(self, longest_step: float) -> None:
        if not self._thread.is_alive():
            raise RuntimeError("The engine thread has died.")
        began = self._step_began
        if began is not None and time.monotonic() - began > longest_step:
            raise RuntimeError(f"An engine step has run for more than {longest_step:g} seconds.")

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _between_steps(self, work: Callable[[], None]) -> Future[None]:
        """Have the thread do `work`. An error in it stops the engine."""

        def run() -> None:
            work()
            self._calls.remove(done)
            done.set_result(None)

        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        with self._stopping:
            if self._stopped:
                raise engine_stopped()
            self._calls.add(done)
            self._commands.put(run)
        return done

    async def _check_images(self, job: Job) -> None:
        if not any(images_by_prompt(job)):
            return
        if self._adapter_check is None:
            raise RequestError(
                f"This model takes no images, because {self.info.cannot_see_because}."
            )
        if job.adapter is not None:
            await self._adapter_check.check(job.adapter)

    async def _task(self, job: Job, namespace: Namespace) -> Task:
        if isinstance(job, ChoicesJob):
            return ChoicesTask(job, namespace, self._vocabulary, self._window)
        matcher = None if job.grammar is None else await self._grammars.matcher(job.grammar)
        return GenerationTask(job, namespace, self._vocabulary, matcher)

    def _submit(self, task: Task) -> _Mailbox:
        with self._stopping:
            if self._stopped:
                raise engine_stopped()
            mailbox = self._mailboxes[task] = _Mailbox(task.streams)
            self._commands.put(partial(self._versions.add, task))
        return mailbox

    def _serve(self) -> None:
        flushed = -float("inf")
        try:
            while self._run_commands():
                self._step_began = now = time.monotonic()
                interval = _SECONDS_PER_STREAM * (self._core.schedulable_tasks - 1)
                if flush := now - flushed >= min(max(interval, _SHORTEST_WAIT), _LONGEST_WAIT):
                    flushed = now
                updates = self._core.step(flush)
                self._step_began = None
                self._deliver(updates)
        except Exception:
            logger.exception("The engine thread has died.")
        finally:
            self._fail_all_tasks()

    def _deliver(self, updates: dict[Task, Progress]) -> None:
        self.stats = self._core.stats()
        for task, progress in updates.items():
            is_full = self._mailboxes[task].put(progress)
            if progress.done:
                del self._mailboxes[task]
            elif is_full:
                self._core.apply_backpressure(task)
                self.stats = self._core.stats()

    def _run_commands(self) -> bool:
        """Run all commands, waiting for one while there is no work. Returns whether to go on."""
        while not (self._core.has_work and self._commands.empty()) or self._versions.holds_steps:
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _cancel(self, task: Task) -> None:
        self._core.remove(task)
        self._mailboxes.pop(task, None)
        self.stats = self._core.stats()

    def _fail_all_tasks(self) -> None:
        with self._stopping:
            self._stopped = True
        for call in self._calls:
            call.set_exception(engine_stopped())
        for mailbox in self._mailboxes.values():
            mailbox.put(Progress(error=engine_stopped(), done=True))
