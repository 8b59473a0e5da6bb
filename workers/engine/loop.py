"""The engine's own thread, and the mailboxes through which asyncio code talks to it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from workers.engine.core import EngineCore
from workers.engine.grammar.compiler import GrammarCompiler
from workers.engine.scheduling.choices import ChoicesTask
from workers.engine.scheduling.delivery import Progress
from workers.engine.scheduling.tasks import GenerationTask, Task
from workers.messages.errors import engine_stopped
from workers.messages.jobs import ChoicesJob, Job
from workers.messages.namespace import Namespace
from workers.messages.reports import EngineInfo, Report, merge_reports
from workers.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# A message costs CPU in three processes. With many streams each therefore sends less often, and
# more at a time; the first and the last message never wait.
_SECONDS_PER_STREAM = 0.012
_LONGEST_WAIT = 0.2


class _Mailbox:
    """Takes a task's progress without ever blocking the engine; the reader gets it in one piece."""

    def __init__(self, stream: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._lock = threading.Lock()
        self._unread = Progress()
        self._stream = stream
        self._last_woken = -float("inf")

    def put(self, progress: Progress) -> None:
        with self._lock:
            self._unread.reports += progress.reports
            self._unread.error, self._unread.done = progress.error, progress.done
            unread = bool(self._unread.reports)
        now = time.monotonic()
        due = self._stream or now - self._last_woken >= _LONGEST_WAIT
        if progress.done or (unread and due):
            self._last_woken = now
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._ready.set)

    async def take(self) -> Progress:
        await self._ready.wait()
        self._ready.clear()
        with self._lock:
            progress, self._unread = self._unread, Progress()
        return progress


class Engine:
    def __init__(
        self,
        core: EngineCore,
        vocabulary: Vocabulary,
        grammars: GrammarCompiler,
        window: int,
        namespace: Namespace,
        info: EngineInfo,
    ) -> None:
        self.info = info
        self.stats = core.stats()
        self._core = core
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._window = window
        self._namespace = namespace
        # (task, mailbox) adds a task, (task, None) cancels it, and None stops the thread.
        self._orders: queue.SimpleQueue[tuple[Task, _Mailbox | None] | None] = queue.SimpleQueue()
        self._mailboxes: dict[Task, _Mailbox] = {}
        self._step_began: float | None = None
        self._stopped = False
        self._stopping = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    async def run(self, job: Job) -> AsyncGenerator[list[Report], None]:
        """Yield the job's reports as they are ready. Closing the generator cancels the job."""
        task = await self._task(job)
        mailbox = _Mailbox(stream=not isinstance(job, ChoicesJob) and job.stream)
        with self._stopping:
            if self._stopped:
                raise engine_stopped()
            self._orders.put((task, mailbox))
        progress = Progress()
        try:
            while not progress.done:
                progress = await mailbox.take()
                if progress.reports:
                    yield merge_reports(progress.reports)
                if progress.error is not None:
                    raise progress.error
        finally:
            if not progress.done:
                self._orders.put((task, None))

    def check_health(self, longest_step: float) -> None:
        if not self._thread.is_alive():
            raise RuntimeError("The engine thread has died.")
        began = self._step_began
        if began is not None and time.monotonic() - began > longest_step:
            raise RuntimeError(f"An engine step has run for more than {longest_step:g} seconds.")

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    async def _task(self, job: Job) -> Task:
        namespace = replace(self._namespace, salt=job.salt)
        if isinstance(job, ChoicesJob):
            return ChoicesTask(job, namespace, self._vocabulary, self._window)
        matcher = None if job.grammar is None else await self._grammars.matcher(job.grammar)
        return GenerationTask(job, namespace, self._vocabulary, matcher)

    def _serve(self) -> None:
        flushed = -float("inf")
        try:
            while self._follow_orders():
                self._step_began = now = time.monotonic()
                interval = min(_SECONDS_PER_STREAM * (len(self._mailboxes) - 1), _LONGEST_WAIT)
                if flush := now - flushed >= interval:
                    flushed = now
                updates = self._core.step(flush)
                self._step_began = None
                self.stats = self._core.stats()
                for task, progress in updates.items():
                    self._mailboxes[task].put(progress)
                    if progress.done:
                        del self._mailboxes[task]
        except Exception:
            logger.exception("The engine thread has died.")
        finally:
            self._fail_everyone()

    def _follow_orders(self) -> bool:
        """Take all orders, waiting for one while there is no work. Returns whether to go on."""
        while not (self._core.has_work and self._orders.empty()):
            order = self._orders.get()
            if order is None:
                return False
            task, mailbox = order
            if mailbox is None:
                self._core.remove(task)
                self._mailboxes.pop(task, None)
                self.stats = self._core.stats()
            else:
                self._core.add(task)
                self._mailboxes[task] = mailbox
        return True

    def _fail_everyone(self) -> None:
        with self._stopping:
            self._stopped = True
        mailboxes = list(self._mailboxes.values())
        while not self._orders.empty():
            if (order := self._orders.get()) is not None and order[1] is not None:
                mailboxes.append(order[1])
        for mailbox in mailboxes:
            mailbox.put(Progress(error=engine_stopped(), done=True))
