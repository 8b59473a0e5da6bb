"""The tokenizer deployment."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from logprobe_workers.deployments.imports import import_transformers_without_torch, lasting_imports
from logprobe_workers.deployments.pinning import TOKENIZER, Pins, load_pinned, pin
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.identity import model_changed
from logprobe_workers.messages.images import Image
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.requests import (
    LANE_SIZES,
    EncodeChoicesRequest,
    EncodeRequest,
    JoinedQuestion,
    TokenizerInfo,
)
from logprobe_workers.text.tokens.decoding import Prompt

Request = TypeVar("Request", EncodeRequest, EncodeChoicesRequest)
Answer = TypeVar("Answer")

_IMAGE_THREADS = 2  # a picture of the largest size takes most of a gigabyte while it is processed


class TokenizerService:
    def __init__(self, options: ModelOptions, pins: Pins | None = None) -> None:
        # Imported here, so that whoever only builds the graph does not load transformers.
        with lasting_imports():
            if not options.trust_remote_code:  # a model's own code may count on torch
                import_transformers_without_torch()
            from logprobe_workers.text.service import TextService

        self._pins = pins or Pins()
        self._text, files = load_pinned(TextService, options, self._pins, weights=False)
        self._identity = self._text.info.identity
        self._pinned = files | {TOKENIZER: self._identity}
        pin(self._pinned, options, self._pins)
        # A pool for each size of request. The largest take hundreds of MB, so go one at a time.
        self._pools = [ThreadPoolExecutor(threads) for threads in (4, 2, 1)]
        self._image_pool = ThreadPoolExecutor(_IMAGE_THREADS)
        # Behind a queue of new images, a fetch would find that they had pushed its pixels out.
        self._fetch_pool = ThreadPoolExecutor(_IMAGE_THREADS)

    async def reconfigure(self, scope: str) -> None:
        """Pins this replica's files in the new build, when an update keeps the replica."""
        replace(self._pins, scope=scope).hold(self._pinned)

    async def can_answer(self) -> bool:
        return True

    async def describe(self, expected: str | None = None) -> TokenizerInfo | RequestError:
        return self._text.info if expected in (None, self._identity) else model_changed()

    async def encode(
        self, request: EncodeRequest, expected: str | None = None
    ) -> list[Prompt] | RequestError:
        return await self._answer(self._text.encode, request, expected)

    async def encode_choices(
        self, request: EncodeChoicesRequest, expected: str | None = None
    ) -> list[JoinedQuestion] | RequestError:
        return await self._answer(self._text.encode_choices, request, expected)

    async def with_inputs(self, image: Image) -> Image | RequestError:
        """Gives an engine's replica the pixels of a job's image."""
        return await _on_thread(self._fetch_pool, self._text.with_inputs, image)

    async def _answer(
        self, work: Callable[[Request], Answer], request: Request, expected: str | None
    ) -> Answer | RequestError:
        """Runs `work` on a thread. Tokenising releases the GIL, so a long text delays no other."""
        if expected not in (None, self._identity):
            return model_changed()
        if self._text.info.cannot_see_because is None and request.images:
            return await _on_thread(self._image_pool, work, request)
        return await _on_thread(self._pools[bisect_left(LANE_SIZES, request.size)], work, request)


async def _on_thread(
    pool: ThreadPoolExecutor, work: Callable[[Any], Answer], argument: object
) -> Answer | RequestError:
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, work, argument)
    except RequestError as error:
        return error
