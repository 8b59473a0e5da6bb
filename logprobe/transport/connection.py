"""A connection to one model's API, which turns replies into values and exceptions."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import httpx
import orjson
import safetensors.numpy

from logprobe.aliases import Json
from logprobe.errors import InputError, LogprobeError
from logprobe.transport.address import http_client, redact_url
from logprobe.transport.images import Image, data_url
from logprobe.transport.retries import Sender, error_field, error_message

_WITH_ARRAYS = orjson.OPT_SERIALIZE_NUMPY
# An item's index in one of our batches means nothing to the caller.
_ITEM_PATH = re.compile(r"(?<=`)(items|prompts|sequences)\[\d+\]\.|(?<=`document)s\[\d+\]")
_run_fingerprint: ContextVar[str] = ContextVar("run_fingerprint")


@dataclass(frozen=True)
class ModelInfo:
    name: str
    fingerprint: str
    window: int
    start_id: int  # of the model's start token
    start_token: str  # and its text
    opening: str | None  # the tokens that the tokenizer puts before a text
    takes_updates: bool
    revision: str | None  # the commit, for a model from the Hub whose weights stay as they are
    dtype: str


class Connection:
    model: ModelInfo
    # Takes weights, a version's name and a config. Returns that name and the new fingerprint.
    update_in_process: (
        Callable[[Any, str | None, Json | None], Awaitable[tuple[str, str]]] | None
    ) = None

    def __init__(self, sender: Sender, concurrency: int) -> None:
        self.concurrency = concurrency
        self.ignored: set[str] = set()  # request fields that the server reported as ignored
        # Calls a route of a model in this process, without HTTP and with arrays as they are.
        self.direct: Callable[[str, Json], Awaitable[httpx.Response]] | None = None
        self._sender = sender
        self._semaphore = asyncio.Semaphore(concurrency)

    async def choose_model(self, name: str | None) -> None:
        # The server starts an empty prompt from the model's start token.
        empty = {"model": name, "prompt": "", "add_special_tokens": False, "max_tokens": 0}
        echo = {"return_token_ids": True, "echo": True, "logprobs": 0}
        letter = {"model": name, "prompt": "a", "return_offsets": True}
        try:
            reply = read_reply(await self._send("/v1/completions", empty | echo))
            [choice], tokenized = (
                reply["choices"],
                read_reply(await self._send("/tokenize", letter)),
            )
            info = await self.get("/info", model=reply["model"])
            takes_updates = "weight_versions" in choice
            self.model = ModelInfo(
                name=reply["model"],
                fingerprint=reply["system_fingerprint"],
                window=tokenized["max_model_len"],
                start_id=choice["prompt_token_ids"][0],
                start_token=choice["logprobs"]["tokens"][0],
                opening=_before_the_letter(tokenized["pieces"]),
                takes_updates=takes_updates,
                revision=None if takes_updates else info["model_sha"],
                dtype=info["model_dtype"].removeprefix("torch."),
            )
        except InputError as error:
            raise LogprobeError(str(error)) from error
        except (LookupError, TypeError, ValueError) as error:
            raise LogprobeError(f"{self._sender.address} is not a logprobe server.") from error

    @property
    def run_fingerprint(self) -> str:
        """That of the weights whose replies the calling task takes."""
        return _run_fingerprint.get(self.model.fingerprint)

    async def post(self, path: str, **fields: Any) -> Json:
        """Returns the reply. Raises `InputError` if the server refuses the request."""
        reply = await self.post_across_versions(path, **fields)
        expected = self.run_fingerprint
        if reply.get("system_fingerprint", expected) != expected:
            raise LogprobeError("The server's model changed during the run.")
        return reply

    async def post_across_versions(self, path: str, **fields: Any) -> Json:
        """Like `post`, for a reply that may come from weights that were updated meanwhile."""
        response = await self._send(path, {"model": self.model.name} | fields)
        reply = read_reply(response)
        self.ignored.update(response.headers.get("x-ignored-fields", "").replace(",", " ").split())
        return reply

    async def upload(self, path: str, content: bytes) -> None:
        url = httpx.URL(path, params={"model": self.model.name})
        read_reply(await self._sender.send(str(url), content))

    def expect(self, fingerprint: str) -> None:
        """Takes replies of other weights from now on."""
        self.model = replace(self.model, fingerprint=fingerprint)

    async def begin_run(self) -> None:
        """Takes up the weights that another client may have sent. The calling task, and those that
        it starts, then take replies of no others, even if another thread sends some."""
        if self.model.takes_updates and self.update_in_process is None:
            await self.choose_model(self.model.name)
        _run_fingerprint.set(self.model.fingerprint)

    async def get(self, path: str, **query: str) -> Json:
        return read_reply(await self._send(str(httpx.URL(path, params=query)), None))

    async def _send(self, path: str, body: Json | None) -> httpx.Response:
        if self.direct is not None and body is not None and _is_plain(path, body):
            async with self._semaphore:
                return await self.direct(path, body)
        try:
            content = None if body is None else orjson.dumps(body, _as_json, _WITH_ARRAYS)
        except orjson.JSONEncodeError as error:
            if isinstance(error.__cause__, InputError):
                raise error.__cause__ from None
            raise InputError(f"It cannot be sent as JSON: {error}.") from error
        async with self._semaphore:
            return await self._sender.send(path, content)


@asynccontextmanager
async def open_connection(
    url: str,
    model: str | None,
    api_key: str | None,
    concurrency: int,
    transport: httpx.AsyncBaseTransport | None = None,
) -> AsyncIterator[Connection]:
    """Connects to the server at `url`, or through `transport` to an API in this process."""
    key = (api_key or os.environ.get("LOGPROBE_API_KEY", "")).strip()
    async with http_client(url, key, transport) as http:
        connection = Connection(Sender(http, is_remote=transport is None), concurrency)
        await connection.choose_model(model)
        yield connection


def _before_the_letter(pieces: list[Json]) -> str | None:
    added = takewhile(lambda piece: bytes(piece["bytes"]).strip() not in (b"", b"a"), pieces)
    return "".join(piece["token"] for piece in added) or None


def _as_json(value: object) -> str:
    if not isinstance(value, Image):
        raise TypeError
    return data_url(value)


def _is_plain(path: str, body: Json) -> bool:
    """Whether it scores or tokenises only texts and ids. Messages may hold any of the caller's
    objects, which JSON makes plain."""
    if path == "/v1/logprobs":
        return not any("messages" in sequence for sequence in body["sequences"])
    return path == "/tokenize" and "messages" not in body


def read_reply(response: httpx.Response) -> Json:
    """Returns a reply's JSON, or a binary reply's arrays and metadata. Raises on an error."""
    if response.status_code == 200:
        is_binary = response.headers.get("content-type") == "application/octet-stream"
        try:
            reply: Json = (_read_safetensors if is_binary else orjson.loads)(response.content)
        except (ValueError, safetensors.SafetensorError) as error:
            form = "safetensors" if is_binary else "JSON"
            raise LogprobeError(f"{redact_url(response.url)} did not answer in {form}.") from error
        return reply
    message = error_message(response)
    if response.status_code in (400, 413) or error_field(response, "code") == "not_finite":
        raise InputError(_ITEM_PATH.sub("", message))
    hint = " Give `api_key` or set LOGPROBE_API_KEY." if response.status_code == 401 else ""
    raise LogprobeError(message + hint)


def _read_safetensors(data: bytes) -> Json:
    # The library reads metadata only from a file. It is in the JSON after the first eight bytes.
    header = orjson.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata: Json = header.get("__metadata__", {})
    return metadata | safetensors.numpy.load(data)
