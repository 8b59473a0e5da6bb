"""Requests to the API, with patience for a server that is full or restarting."""

import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx
import orjson
import safetensors.numpy
from tqdm import tqdm  # type: ignore[import-untyped]

from serve_app.client.errors import InputError, LogprobeError

Json = dict[str, Any]

RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 15)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
# A place in one of our requests means nothing to the caller.
_ITEM_NAME = re.compile(r"^`(items|sequences)\[\d+\]`: |(?<=^`)(items|sequences)\[\d+\]\.")


@dataclass(frozen=True)
class ModelFacts:
    name: str
    fingerprint: str
    window: int
    start_id: int  # BOS, else EOS
    has_columns: bool  # whether the server has `/v1/logprobs`


class Connection:
    model: ModelFacts

    def __init__(self, http: httpx.AsyncClient, concurrency: int, retries: bool) -> None:
        self.concurrency = concurrency
        self._http = http
        self._retries = retries
        self._slots = asyncio.Semaphore(concurrency)
        self._has_waited = False

    async def choose_model(self, name: str | None) -> None:
        asked = {"model": name, "prompt": "", "add_special_tokens": False}
        try:
            # The server starts an empty prompt from the model's start token.
            probe = asked | {"max_tokens": 0, "return_token_ids": True}
            reply = read_reply(await self._send("/v1/completions", probe))
            [start_id] = reply["choices"][0]["prompt_token_ids"]
            window = read_reply(await self._send("/tokenize", asked))["max_model_len"]
            nothing = {"model": name, "sequences": [{"ids": [start_id]}]}
            has_columns = (await self._send("/v1/logprobs", nothing)).status_code == 200
            self.model = ModelFacts(
                reply["model"], reply["system_fingerprint"], window, start_id, has_columns
            )
        except InputError as error:
            raise LogprobeError(str(error)) from error
        except (LookupError, TypeError, ValueError) as error:
            raise LogprobeError(f"{self._http.base_url} is not a logprobe server.") from error

    async def post(self, path: str, **fields: Any) -> Json:
        """Raises `InputError` if the server refuses what was sent."""
        body = {"model": self.model.name} | fields
        reply = read_reply(await self._send(path, body, RETRY_SECONDS if self._retries else ()))
        if reply.get("system_fingerprint", self.model.fingerprint) != self.model.fingerprint:
            raise LogprobeError("The server's model or version changed during the run.")
        return reply

    async def _send(
        self, path: str, body: Json, retry_seconds: Iterable[float] = ()
    ) -> httpx.Response:
        try:
            content = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        except orjson.JSONEncodeError as error:
            raise InputError(f"It cannot be sent as JSON: {error}.") from error
        pauses = iter(retry_seconds)
        async with self._slots:
            while True:
                try:
                    response = await self._post_when_admitted(path, content)
                except httpx.RequestError as error:
                    problem = (
                        f"No answer from {self._http.base_url} ({error or type(error).__name__}). "
                        "Is `logprobe serve` running there?"
                    )
                else:
                    if response.status_code not in (502, 503, 504):
                        return response
                    problem = _error_field(response, "message") or _status(response)
                if (pause := next(pauses, None)) is None:
                    raise LogprobeError(problem)
                await asyncio.sleep(pause)

    async def _post_when_admitted(self, path: str, content: bytes) -> httpx.Response:
        while (response := await self._http.post(path, content=content)).status_code == 429:
            if not self._has_waited:
                tqdm.write("The server is full; waiting for room.", sys.stderr)
                self._has_waited = True
            seconds = response.headers.get("retry-after", "")
            await asyncio.sleep(int(seconds) if seconds.isdecimal() else 1)
        return response


@asynccontextmanager
async def open_connection(
    url: str,
    model: str | None,
    api_key: str | None,
    concurrency: int,
    transport: httpx.AsyncBaseTransport | None = None,
) -> AsyncIterator[Connection]:
    """`transport` leads to an API in this process, which no waiting would bring back."""
    headers = {"content-type": "application/json"}
    if key := (api_key or os.environ.get("LOGPROBE_API_KEY", "")).strip():
        if not (key.isascii() and key.isprintable()):
            raise LogprobeError("The API key has a character that is not ASCII.")
        headers["authorization"] = f"Bearer {key}"
    try:
        address = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        base = httpx.URL(address)
    except httpx.InvalidURL as error:
        raise LogprobeError(f"`url`: {error}.") from error
    if not 0 <= (base.port or 0) < 2**16:
        raise LogprobeError(f"`url`: {base.port} is no port.")
    async with httpx.AsyncClient(
        base_url=base,
        headers=headers,
        timeout=httpx.Timeout(None, connect=10),  # the server has the deadline
        limits=httpx.Limits(max_connections=None),
        trust_env=base.host not in _LOOPBACK,  # a proxy cannot reach this machine's loopback
        transport=transport,
    ) as http:
        connection = Connection(http, concurrency, retries=transport is None)
        await connection.choose_model(model)
        yield connection


def read_reply(response: httpx.Response) -> Json:
    """A binary reply gives its columns as arrays, beside its metadata."""
    if response.status_code == 200:
        is_binary = response.headers.get("content-type") == "application/octet-stream"
        try:
            reply: Json = (_read_safetensors if is_binary else orjson.loads)(response.content)
        except (ValueError, safetensors.SafetensorError) as error:
            form = "safetensors" if is_binary else "JSON"
            raise LogprobeError(f"{response.url} did not answer in {form}.") from error
        return reply
    message = _error_field(response, "message") or _status(response)
    if response.status_code in (400, 413) or _error_field(response, "code") == "not_finite":
        raise InputError(_ITEM_NAME.sub("", message))
    hint = " Give `api_key` or set LOGPROBE_API_KEY." if response.status_code == 401 else ""
    raise LogprobeError(message + hint)


def _read_safetensors(data: bytes) -> Json:
    # The library reads metadata only from a file. It is in the JSON after the first eight bytes.
    header = orjson.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata: Json = header.get("__metadata__", {})
    return metadata | safetensors.numpy.load(data)


def _error_field(response: httpx.Response, name: str) -> str | None:
    try:
        return str(response.json()["error"][name])
    except (LookupError, TypeError, ValueError):
        return None


def _status(response: httpx.Response) -> str:
    return f"{response.url} answered {response.status_code} {response.reason_phrase}."
