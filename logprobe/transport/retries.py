"""Sends requests with retries, to a server that may be full, starting, restarting or hung."""

import asyncio
import sys
import time
from contextlib import suppress

import httpx
from tqdm import tqdm

from logprobe.errors import LogprobeError
from logprobe.transport.address import redact_url
from serve_app.settings import DEADLINE_HEADER, DEFAULT_REQUEST_TIMEOUT

RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 15)
HEALTH_INTERVAL: float = 30  # seconds without a reply, after which `/health` is asked
HEALTH_TIMEOUT: float = 30


class Sender:
    """Sends requests, and retries if `is_remote`. An API in this process would not recover."""

    def __init__(self, http: httpx.AsyncClient, is_remote: bool) -> None:
        self.address = redact_url(http.base_url)
        self._http = http
        self._is_remote = is_remote
        self._has_answered = False
        self._deadline = DEFAULT_REQUEST_TIMEOUT
        self._logged: set[str] = set()

    async def send(self, path: str, content: bytes | None) -> httpx.Response:
        """POSTs `content`, or GETs without any. A transient failure is retried after each of
        `RETRY_SECONDS`, and then raises `LogprobeError`."""
        request = self._http.build_request("POST" if content else "GET", path, content=content)
        if not self._is_remote:
            return await self._http.send(request)
        delays = iter(RETRY_SECONDS)
        while True:
            try:
                response = await self._send_when_admitted(request)
            except TimeoutError:
                problem = f"{self.address} has stopped answering."
                self._log_once("The server does not answer; trying again.")
            except httpx.RequestError as error:
                problem = (
                    f"No answer from {self.address} ({str(error) or type(error).__name__}). "
                    "Is `logprobe serve` running there?"
                )
                if not self._has_answered:  # the address is more likely wrong
                    raise LogprobeError(problem) from error
            else:
                if not _is_transient(response):
                    return response
                problem = error_message(response)
            if (delay := next(delays, None)) is None:
                raise LogprobeError(problem)
            await asyncio.sleep(delay)

    async def _send_when_admitted(self, request: httpx.Request) -> httpx.Response:
        while True:
            response = await self._send_while_alive(request)
            self._has_answered = True
            if response.status_code == 429:
                self._log_once("The server is full; waiting for capacity.")
            elif response.status_code == 503 and error_field(response, "code") == "not_ready":
                self._log_once("The server is starting; waiting for it.")
            else:
                return response
            seconds = response.headers.get("retry-after", "")
            await asyncio.sleep(int(seconds) if seconds.isdecimal() else 1)

    async def _send_while_alive(self, request: httpx.Request) -> httpx.Response:
        """Returns the response, or raises `TimeoutError` once `/health` times out or the server's
        deadline has passed. Elapsed time alone cannot tell a long request from a hung server."""
        started, reply = time.monotonic(), asyncio.create_task(self._http.send(request))
        try:
            while True:
                await asyncio.wait([reply], timeout=HEALTH_INTERVAL)
                is_alive = reply.done() or await self._responds_to_health()
                if reply.done():
                    return reply.result()
                is_overdue = time.monotonic() - started > self._deadline + HEALTH_INTERVAL
                if is_overdue or not is_alive:
                    raise TimeoutError
        finally:
            reply.cancel()
            await asyncio.gather(reply, return_exceptions=True)

    async def _responds_to_health(self) -> bool:
        """Returns false only on a timeout: a server that refuses connections may be finishing its
        requests before it stops."""
        try:
            health = await self._http.get("/health", timeout=HEALTH_TIMEOUT)
        except httpx.RequestError as error:
            return not isinstance(error, httpx.TimeoutException)
        with suppress(KeyError, ValueError):
            self._deadline = float(health.headers[DEADLINE_HEADER])
        return True

    def _log_once(self, notice: str) -> None:
        if notice not in self._logged:
            self._logged.add(notice)
            tqdm.write(notice, sys.stderr)


def _is_transient(response: httpx.Response) -> bool:
    """Whether a retry may succeed. Serve's proxy reports a dead ingress as a plain 500."""
    is_bare_500 = response.status_code == 500 and error_field(response, "message") is None
    return is_bare_500 or response.status_code in (502, 503, 504)


def error_message(response: httpx.Response) -> str:
    return (
        error_field(response, "message")
        or f"{redact_url(response.url)} answered {response.status_code} {response.reason_phrase}."
    )


def error_field(response: httpx.Response, name: str) -> str | None:
    try:
        return str(response.json()["error"][name])
    except (LookupError, TypeError, ValueError):
        return None
