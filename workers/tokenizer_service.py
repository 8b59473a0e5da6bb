"""The tokenizer deployment."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from workers.errors import RequestError
from workers.options import ModelOptions
from workers.text.decoding import Prompt
from workers.text.requests import EncodeRequest, JoinedQuestion, JoinRequest, TokenizerInfo

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class TokenizerService:
    def __init__(self, options: ModelOptions) -> None:
        # Imported here, so that whoever only builds the graph does not load transformers.
        from workers.text.service import TextService

        self._text = TextService.load(options)

    async def describe(self) -> TokenizerInfo:
        return self._text.info

    async def encode(self, request: EncodeRequest) -> list[Prompt] | RequestError:
        return await _answer(self._text.encode, request)

    async def join(self, request: JoinRequest) -> list[JoinedQuestion] | RequestError:
        return await _answer(self._text.join, request)


async def _answer(work: Callable[[Request], Answer], request: Request) -> Answer | RequestError:
    """Tokenising releases the GIL, so on a thread a long text holds up no short one."""
    try:
        return await asyncio.to_thread(work, request)
    except RequestError as error:
        return error
