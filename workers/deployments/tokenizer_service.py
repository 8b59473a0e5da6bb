"""The tokenizer deployment."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from logprobe_workers.deployments.imports import import_transformers_without_torch, lasting_imports
from logprobe_workers.deployments.pinning import TOKENIZER, Pins, load_pinned, pin
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.identity import model_changed
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.requests import (
    LANE_SIZES,
    EncodeRequest,
    JoinedQuestion,
    JoinRequest,
    TokenizerInfo,
)
from logprobe_workers.text.tokens.decoding import Prompt

Request = TypeVar("Request", EncodeRequest, JoinRequest)
Answer = TypeVar("Answer")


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
        # A text of the last lane takes hundreds of MB, so those go one at a time.
        self._lanes = [ThreadPoolExecutor(threads) for threads in (4, 2, 1)]

    async def reconfigure(self, scope: str) -> None:
        """An update that keeps this replica goes on with its files."""
        replace(self._pins, scope=scope).hold(self._pinned)

    async def can_answer(self) -> bool:
        return True

    async def describe(self, meant: str | None = None) -> TokenizerInfo | RequestError:
        return self._text.info if meant in (None, self._identity) else model_changed()

    async def encode(
        self, request: EncodeRequest, meant: str | None = None
    ) -> list[Prompt] | RequestError:
        return await self._answer(self._text.encode, request, meant)

    async def join(
        self, request: JoinRequest, meant: str | None = None
    ) -> list[JoinedQuestion] | RequestError:
        return await self._answer(self._text.join, request, meant)

    async def _answer(
        self, work: Callable[[Request], Answer], request: Request, meant: str | None
    ) -> Answer | RequestError:
        """Tokenising releases the GIL, so on a thread a long text holds up no short one."""
        if meant not in (None, self._identity):
            return model_changed()
        try:
            lane = self._lanes[bisect_left(LANE_SIZES, request.size)]
            return await asyncio.get_running_loop().run_in_executor(lane, work, request)
        except RequestError as error:
            return error
