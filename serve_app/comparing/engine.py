"""A loaded model in a comparison: the engine scores windows, and gives final hidden states."""

import asyncio
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import numpy as np

from logprobe_workers.engine.head.divergence import kl_divergences
from logprobe_workers.engine.loop import Engine
from logprobe_workers.engine.runners.runner import Project
from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.jobs import GenerationJob, Ids, Views
from logprobe_workers.messages.reports import Column, Scores
from serve_app.api.planning.adapter_files import read_adapter
from serve_app.api.planning.adapter_registry import AdapterRegistry

Value = TypeVar("Value")

_VIEWS = Views(top_k=1, hidden_states=True)
_ROWS_PER_CALL = 512  # Ctrl+C waits for the call that is running


class ComparedEngine:
    """Its methods block, and run one job at a time. Two loads of a model thus take the same steps,
    and get the same bits even from a runner whose bits follow the batch."""

    def __init__(self, engine: Engine, adapter_folder: str | None) -> None:
        self._engine = engine
        self._loop_thread = ThreadPoolExecutor(1)  # the caller's may have a running event loop
        try:
            self._adapter = self._wait(self._prepare(adapter_folder)) if adapter_folder else None
            self._head = self._wait(engine.output_head(self._adapter))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.close()  # first, since that ends a job which the other thread waits for
        self._loop_thread.shutdown()

    def output_head(self) -> Project:
        return self._head

    def score(self, prompts: Sequence[Ids], starts: Sequence[int]) -> Scores:
        """Returns the prompts' scores from their starts on, end to end, each with the best token
        and `hidden_states`."""
        job = GenerationJob(
            tuple(prompts),
            max_tokens=(0,) * len(prompts),
            prompt_views=_VIEWS,
            starts=tuple(starts),
            adapter=self._adapter,
        )
        return self._wait(self._collect(job))

    def kl_divergences(self, hidden: Column, base_head: Project, base_hidden: Column) -> Column:
        """Returns the divergence from the base to this model, for each row of final states."""
        parts = []
        for first in range(0, len(hidden), _ROWS_PER_CALL):
            rows = slice(first, first + _ROWS_PER_CALL)
            work = partial(
                kl_divergences,
                head=self._head,
                hidden=hidden[rows],
                base_head=base_head,
                base_hidden=base_hidden[rows],
            )
            parts.append(self._engine.call(work))
        return np.concatenate(parts)

    def _wait(self, work: Coroutine[Any, Any, Value]) -> Value:
        return self._loop_thread.submit(asyncio.run, work).result()

    async def _prepare(self, folder: str) -> Adapter:
        registry = AdapterRegistry()
        await registry.put("compared", read_adapter(folder), False, self._engine.prepare)
        [registered] = await registry.all()
        return registered.adapter

    async def _collect(self, job: GenerationJob) -> Scores:
        async with aclosing(self._engine.run(job)) as batches:
            scored = {report.index: report.scored async for batch in batches for report in batch}
        return Scores.join([scores for _, scores in sorted(scored.items()) if scores is not None])
