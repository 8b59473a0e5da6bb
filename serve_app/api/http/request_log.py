"""One log line and one count for each request. Neither holds anything from its body or path."""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.http.metrics import Metrics

logger = logging.getLogger(__name__)

HUNG_UP = 499
_PROBES = ("/health", "/ready", "/metrics")


@dataclass
class RequestRecord:
    id: str = "-"
    route: str = "other"
    status: int = HUNG_UP  # a stream that ends in an error event takes that error's status
    began: float = field(default_factory=time.monotonic)
    is_admitted: bool = False  # its tokens have been counted in the backlog
    ignored: list[str] = field(default_factory=list)  # fields, for `x-ignored-fields`


_current: ContextVar[RequestRecord] = ContextVar("request")


def current_request() -> RequestRecord:
    return _current.get(None) or RequestRecord()


@contextmanager
def recorded() -> Iterator[RequestRecord]:
    """Yields the record of a request that does not come through HTTP."""
    token = _current.set(record := RequestRecord())
    try:
        yield record
    finally:
        _current.reset(token)


class RequestLog:
    def __init__(self, app: ASGIApp, metrics: Metrics, errors_only: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._errors_only = errors_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        # Serve's proxy gives each request an id, or keeps the client's, and returns it itself.
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), None)
        record = RequestRecord(str(uuid.uuid4()) if given is None else quote(given[:128], safe=""))

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                if given is None:
                    header = (b"x-request-id", record.id.encode())
                    message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        token = _current.set(record)
        try:
            await self._app(scope, receive, watch)
        except Exception:
            record.status = 500
            raise
        finally:
            _current.reset(token)
            self._finish(record)

    def _finish(self, record: RequestRecord) -> None:
        seconds = time.monotonic() - record.began
        self._metrics.count_request(record.route, record.status, seconds)
        if record.status >= 400 or not (self._errors_only or record.route in _PROBES):
            logger.info("%s %d %.3f s id=%s", record.route, record.status, seconds, record.id)
