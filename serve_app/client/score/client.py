"""Requests to the server, with patience for one that is full or restarting."""

import asyncio
import os
import sys
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
import orjson
from tqdm import tqdm  # type: ignore[import-untyped]

from serve_app.client.score.errors import BadRowError, ScoreError

Json = dict[str, Any]
Result = TypeVar("Result")

RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 15)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True)
class Model:
    name: str
    fingerprint: str
    window: int
    start_id: int  # BOS, else EOS


class Client:
    model: Model

    def __init__(self, http: httpx.AsyncClient, concurrency: int) -> None:
        self.concurrency = concurrency
        self._http = http
        self._slots = asyncio.Semaphore(concurrency)
        self._has_waited = False

    async def choose_model(self, name: str | None) -> None:
        asked = {"model": name, "prompt": "", "add_special_tokens": False}
        try:
            # The server starts an empty prompt from the model's start token.
            probe = asked | {"max_tokens": 0, "return_token_ids": True}
            reply = await self._send("/v1/completions", probe, retry_seconds=())
            [start_id] = reply["choices"][0]["prompt_token_ids"]
            window = (await self._send("/tokenize", asked, retry_seconds=()))["max_model_len"]
            self.model = Model(reply["model"], reply["system_fingerprint"], window, start_id)
        except BadRowError as error:
            raise ScoreError(str(error).replace("`model`", "--model")) from error
        except (LookupError, TypeError, ValueError) as error:
            raise ScoreError(f"{self._http.base_url} is not a logprobe server.") from error

    async def post(self, path: str, **fields: Any) -> Json:
        """Raises `BadRowError` if the server refuses what was sent."""
        reply = await self._send(path, {"model": self.model.name} | fields, RETRY_SECONDS)
        if reply.get("system_fingerprint", self.model.fingerprint) != self.model.fingerprint:
            raise ScoreError("The server's model or version changed during the run.")
        return reply

    async def _send(self, path: str, body: Json, retry_seconds: Iterable[float]) -> Json:
        content, pauses = orjson.dumps(body), iter(retry_seconds)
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
                        return _read_reply(response)
                    problem = _error_field(response, "message") or _status(response)
                if (pause := next(pauses, None)) is None:
                    raise ScoreError(problem)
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
async def connect(
    url: str, model: str | None, api_key: str | None, concurrency: int
) -> AsyncIterator[Client]:
    headers = {"content-type": "application/json"}
    if key := (api_key or os.environ.get("LOGPROBE_API_KEY", "")).strip():
        if not (key.isascii() and key.isprintable()):
            raise ScoreError("The API key has a character that is not ASCII.")
        headers["authorization"] = f"Bearer {key}"
    try:
        address = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        base = httpx.URL(address)
    except httpx.InvalidURL as error:
        raise ScoreError(f"--url: {error}.") from error
    async with httpx.AsyncClient(
        base_url=base,
        headers=headers,
        timeout=httpx.Timeout(None, connect=10),  # the server has the deadline
        limits=httpx.Limits(max_connections=None),
        trust_env=base.host not in _LOOPBACK,  # a proxy cannot reach this machine's loopback
    ) as http:
        client = Client(http, concurrency)
        await client.choose_model(model)
        yield client


async def in_order(
    work: Iterable[Coroutine[Any, Any, Result]], ahead: int
) -> AsyncGenerator[Result, None]:
    """The results of `work` in its order, with at most `ahead` of it begun and not yet taken."""
    tasks: deque[asyncio.Task[Result]] = deque()
    try:
        for coroutine in work:
            tasks.append(asyncio.create_task(coroutine))
            if len(tasks) >= ahead:
                yield await tasks.popleft()
        while tasks:
            yield await tasks.popleft()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _read_reply(response: httpx.Response) -> Json:
    if response.status_code == 200:
        try:
            reply: Json = orjson.loads(response.content)
        except ValueError as error:
            raise ScoreError(f"{response.url} did not answer in JSON.") from error
        return reply
    message = _error_field(response, "message")
    if response.status_code in (400, 413) or _error_field(response, "code") == "not_finite":
        raise BadRowError(message or _status(response))
    hint = " Give --api-key or set LOGPROBE_API_KEY." if response.status_code == 401 else ""
    raise ScoreError((message or _status(response)) + hint)


def _error_field(response: httpx.Response, name: str) -> str | None:
    try:
        return str(response.json()["error"][name])
    except (LookupError, TypeError, ValueError):
        return None


def _status(response: httpx.Response) -> str:
    return f"{response.url} answered {response.status_code} {response.reason_phrase}."
