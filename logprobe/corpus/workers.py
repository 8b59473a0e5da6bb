"""Who does a corpus's work: this process, unless Ray's workers are asked for."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Protocol

from logprobe.corpus.job import Job, Progress
from logprobe.corpus.shards import Failure, Shard, Survey, read_parts, survey
from logprobe.files.readers.locations import Location
from logprobe.files.resuming.marker import Pinned
from logprobe.runs.row_scorer import Description, RowScorer


class Workers(Protocol):
    def describe(self, pinned: Pinned | None) -> Description:
        """Loads the model, and says what the results will depend on. It is called first."""

    def survey(self, tasks: list[tuple[str, Location]]) -> Iterator[Survey | Failure]: ...

    def score(
        self, job: Job, tasks: list[tuple[Shard, list[range]]]
    ) -> Iterator[Progress | Failure]: ...


class ThisProcess:
    def __init__(self, flags: Namespace, cleanup: ExitStack) -> None:
        self._flags, self._cleanup = flags, cleanup
        self._threads = cleanup.enter_context(ThreadPoolExecutor(flags.concurrency))

    def describe(self, pinned: Pinned | None) -> Description:
        self._scorer = RowScorer(self._flags, pinned)
        self._cleanup.callback(self._scorer.close)  # which ends what the threads wait for
        return self._scorer.description

    def survey(self, tasks: list[tuple[str, Location]]) -> Iterator[Survey | Failure]:
        return (found for task in tasks for found in survey(self._flags, task))

    def score(
        self, job: Job, tasks: list[tuple[Shard, list[range]]]
    ) -> Iterator[Progress | Failure]:
        running: deque[Future[Progress | Failure]] = deque()
        for task in tasks:
            for part in read_parts(self._flags, task):
                running.append(self._threads.submit(job.score, self._scorer, part))
                if len(running) >= self._flags.concurrency:
                    yield running.popleft().result()
        yield from (future.result() for future in running)
