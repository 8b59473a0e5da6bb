"""Gives a job's images their inputs, just before it enters the engine.

The pixels come straight from the tokenizer service, so no ingress ever holds them.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from logprobe_workers.machine import total_memory
from logprobe_workers.messages.images import Image, Images
from logprobe_workers.messages.jobs import ChoicesJob, Job, images_by_prompt
from logprobe_workers.messages.reports import Report

Fetch = Callable[[Image], Coroutine[Any, Any, Image]]
Batches = AsyncGenerator[list[Report], None]

_SHARES_OF_MEMORY = 8  # the pixels of running jobs take one
_IDLE_BYTES = 256 << 20  # kept for the next question about a recent image


class PixelLoader:
    """Jobs share each image's pixels. One whose pixels would not fit waits for others to end."""

    def __init__(self, fetch: Fetch, most_bytes: int | None = None) -> None:
        self._fetch = fetch
        self._most_bytes = most_bytes or total_memory() // _SHARES_OF_MEMORY
        self._users: Counter[Image] = Counter()
        self._fetches: dict[Image, asyncio.Task[Image]] = {}  # least recently used first
        self._queue, self._released = asyncio.Lock(), asyncio.Event()

    def run(self, job: Job, run: Callable[[Job], Batches]) -> Batches:
        images = dict.fromkeys(placed.image for row in images_by_prompt(job) for placed in row)
        return self._run_loaded(job, images, run) if images else run(job)

    async def _run_loaded(
        self, job: Job, images: Collection[Image], run: Callable[[Job], Batches]
    ) -> Batches:
        async with self._queue:  # in turn, or small jobs could pass a large one for ever
            while self._users and _size({*self._users, *images}) > max(
                self._most_bytes, _size(self._users)
            ):
                self._released.clear()
                await self._released.wait()
            self._users.update(iter(images))
        try:
            loaded = {image: await self._load(image) for image in images}
            async with aclosing(run(_with_images(job, loaded))) as batches:
                async for reports in batches:
                    yield reports
        finally:
            self._users -= Counter(iter(images))
            self._forget_idle()
            self._released.set()

    async def _load(self, image: Image) -> Image:
        fetch = self._fetches.pop(image, None)
        if fetch is None or (fetch.done() and not _has_succeeded(fetch)):
            fetch = asyncio.create_task(self._fetch(image))
        self._fetches[replace(image, file=None)] = fetch
        return await asyncio.shield(fetch)

    def _forget_idle(self) -> None:
        idle = [image for image in self._fetches if image not in self._users]
        size = _size(idle)
        for image in idle:
            if size > _IDLE_BYTES or not _has_succeeded(self._fetches[image]):
                self._fetches.pop(image).cancel()
                size -= image.input_bytes


def _has_succeeded(fetch: asyncio.Task[Image]) -> bool:
    return fetch.done() and not fetch.cancelled() and fetch.exception() is None


def _size(images: Collection[Image]) -> int:
    return sum(image.input_bytes for image in images)


def _with_images(job: Job, loaded: dict[Image, Image]) -> Job:
    def filled(images: Images) -> Images:
        return tuple(replace(placed, image=loaded[placed.image]) for placed in images)

    if isinstance(job, ChoicesJob):
        questions = (replace(asked, images=filled(asked.images)) for asked in job.questions)
        return replace(job, questions=tuple(questions))
    return replace(job, images=tuple(map(filled, job.images)))
