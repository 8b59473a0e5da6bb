"""The engine deployment."""

from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from workers.errors import RequestError
from workers.jobs import Job
from workers.options import ModelOptions
from workers.reports import EngineInfo, EngineStats, Report

_LONGEST_STEP_SECONDS = 300


class EngineReplica:
    def __init__(self, options: ModelOptions) -> None:
        # Imported here, so that whoever only builds the graph does not load torch.
        from workers.engine.loading import load_engine

        # OpenMP keeps a team of threads for each thread that has used it, and a second team
        # slows the engine's own. This one ends with its thread.
        with ThreadPoolExecutor(1) as loader:
            self._engine = loader.submit(load_engine, options).result()

    async def describe(self) -> EngineInfo:
        return self._engine.info

    async def stats(self) -> EngineStats:
        return self._engine.stats

    async def run(self, job: Job) -> AsyncIterator[list[Report] | RequestError]:
        try:
            async with aclosing(self._engine.run(job)) as batches:
                async for reports in batches:
                    yield reports
        except RequestError as error:
            yield error

    async def check_health(self) -> None:
        self._engine.check_health(_LONGEST_STEP_SECONDS)
