"""Sends requests to a server that may be full, starting, restarting or frozen."""

import asyncio
import sys
import time
from contextlib import suppress

import httpx
from tqdm import tqdm

from logprobe.errors import LogprobeError
from logprobe.transport.address import shown
from serve_app.settings import DEADLINE_HEADER, DEFAULT_REQUEST_TIMEOUT

RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 15)
QUIET_SECONDS: float = 30  # until a server is asked whether it lives, and for its answer


class Sender:
    """Without `is_remote` the API is in this process, where no waiting would bring it back."""

    def __init__(self, http: httpx.AsyncClient, is_remote: bool) -> None:
        self.address = shown(http.base_url)
        self._http = http
        self._is_remote = is_remote
        self._has_answered = False
        self._deadline = DEFAULT_REQUEST_TIMEOUT
        self._said: set[str] = set()

    async def send(self, path: str, content: bytes | None) -> httpx.Response:
        """POSTs `content`, or GETs without any. A failure that may pass is retried after each of
        `retry_seconds`, and then raises `LogprobeError`."""
        request = self._http.build_request("POST" if content else "GET", path, content=content)
        if not self._is_remote:
            return await self._http.send(request)
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                response = await self._send_when_admitted(request)
            except TimeoutError:
                problem = f"{self.address} has stopped answering."
                self._say_once("The server is silent; trying again.")
            except httpx.RequestError as error:
                problem = (
                    f"No answer from {self.address} ({str(error) or type(error).__name__}). "
                    "Is `logprobe serve` running there?"
                )
                if not self._has_answered:  # the address is more likely wrong
                    raise LogprobeError(problem) from error
            else:
                if not _may_pass(response):
                    return response
                problem = error_message(response)
            if (pause := next(pauses, None)) is None:
                raise LogprobeError(problem)
            await asyncio.sleep(pause)

    async def _send_when_admitted(self, request: httpx.Request) -> httpx.Response:
        while True:
            response = await self._send_while_alive(request)
            self._has_answered = True
            if response.status_code == 429:
                self._say_once("The server is full; waiting for room.")
            elif response.status_code == 503 and error_field(response, "code") == "not_ready":
                self._say_once("The server is starting; waiting for it.")
            else:
                return response
            seconds = response.headers.get("retry-after", "")
            await asyncio.sleep(int(seconds) if seconds.isdecimal() else 1)

    async def _send_while_alive(self, request: httpx.Request) -> httpx.Response:
        """Raises `TimeoutError` once `/health` gets no answer either, or the server's own deadline
        has passed. A long request is as quiet as a frozen server, so its time tells nothing."""
        began, reply = time.monotonic(), asyncio.create_task(self._http.send(request))
        try:
            while True:
                await asyncio.wait([reply], timeout=QUIET_SECONDS)
                is_alive = reply.done() or await self._ask_health()
                if reply.done():
                    return reply.result()
                if not is_alive or time.monotonic() - began > self._deadline + QUIET_SECONDS:
                    raise TimeoutError
        finally:
            reply.cancel()
            await asyncio.gather(reply, return_exceptions=True)

    async def _ask_health(self) -> bool:
        """Returns false for silence alone: a server that refuses connections may be finishing its
        requests before it stops."""
        try:
            health = await self._http.get("/health", timeout=QUIET_SECONDS)
        except httpx.RequestError as error:
            return not isinstance(error, httpx.TimeoutException)
        with suppress(KeyError, ValueError):
            self._deadline = float(health.headers[DEADLINE_HEADER])
        return True

    def _say_once(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            tqdm.write(notice, sys.stderr)


def _may_pass(response: httpx.Response) -> bool:
    """A 500 without our error object is how Serve's proxy tells of a dead ingress."""
    is_bare_500 = response.status_code == 500 and error_field(response, "message") is None
    return is_bare_500 or response.status_code in (502, 503, 504)


def error_message(response: httpx.Response) -> str:
    return (
        error_field(response, "message")
        or f"{shown(response.url)} answered {response.status_code} {response.reason_phrase}."
    )


def error_field(response: httpx.Response, name: str) -> str | None:
    try:
        return str(response.json()["error"][name])
    except (LookupError, TypeError, ValueError):
        return None
