"""Answers one request: reads its body, calls its handler within the deadline, sends the reply."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.weights import WEIGHTS_CHANGED
from serve_app.api.http.body import Body, validate
from serve_app.api.http.endpoint import Document, Endpoint, EventStream, Upload
from serve_app.api.http.errors import error_response
from serve_app.api.http.json_body import parse_object
from serve_app.api.http.request_log import HUNG_UP, current_request
from serve_app.api.http.writes import as_events, begin_response, coalesced, send_all, sliced
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.service import Service
from serve_app.api.replies.lazy_json import Json, encode
from serve_app.settings import DEADLINE_HEADER

logger = logging.getLogger(__name__)

_BYTES_PER_VALUE = 5  # of a body, roughly
_IGNORED_FIELDS, _IGNORED_FIELDS_CHARS = 512, 1024
_GRACE_SECONDS = 2  # after the deadline, for a reader to take the error event


@dataclass(frozen=True)
class EndpointApp:
    endpoint: Endpoint
    service: Service
    backlog: AbstractAsyncContextManager[None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = current_request()
        record.route = self.endpoint.paths[0]
        try:
            async with asyncio.timeout(None) as hang_up:
                async with AsyncExitStack() as cleanup:
                    await self._answer(Request(scope, receive), send, hang_up, cleanup)
        except TimeoutError:
            record.status = HUNG_UP
        except asyncio.CancelledError:  # Serve's way to tell of a hang-up
            record.status = HUNG_UP
            raise

    async def _answer(
        self, request: Request, send: Send, hang_up: asyncio.Timeout, cleanup: AsyncExitStack
    ) -> None:
        deadline = asyncio.get_running_loop().time() + self.service.settings.request_timeout
        headers = {DEADLINE_HEADER: f"{self.service.settings.request_timeout:g}"}
        endpoint = self.endpoint
        try:
            async with asyncio.timeout_at(deadline):
                body: Any = {**request.query_params, **request.path_params}
                if endpoint.takes is Upload:
                    most = self.service.settings.max_bucket_bytes
                    body = Upload(body, await _read_body(request, most))
                elif endpoint.schema is not None:
                    if not endpoint.is_control:
                        await cleanup.enter_async_context(self.backlog)
                    data, size = await self._read(request)
                    endpoint = endpoint.for_body(data)
                    body = await off_loop_if_large(size, partial(self._validate, endpoint, data))
                    del data  # a large body's objects must not outlive its validation
                    # Serve would cancel the request itself, but a header turns that off.
                    watcher = asyncio.create_task(_expire_on_disconnect(request.receive, hang_up))
                    cleanup.callback(watcher.cancel)
                reply, first = await self._call(endpoint, body)
            ignored = dict.fromkeys(current_request().ignored)
            if names := ", ".join(quote(name[:64], safe="") for name in ignored):
                headers["x-ignored-fields"] = names[:_IGNORED_FIELDS_CHARS].strip()
            if isinstance(reply, Document):
                writes = coalesced(sliced(reply.parts))
                headers |= {
                    "content-type": reply.media_type,
                    "content-length": str(sum(map(len, reply.parts))),
                }
            elif not isinstance(reply, EventStream):
                writes = coalesced(encode(reply))
                headers["content-type"] = "application/json"
            opening = [] if isinstance(reply, EventStream) else list(islice(writes, 2))
        except Exception as raised:
            response = error_response(self._as_request_error(raised), endpoint.format_error)
            await response(request.scope, request.receive, send)
            return
        # `send` waits for a slow reader. One that stays away counts as having hung up.
        async with asyncio.timeout_at(deadline + _GRACE_SECONDS):
            if isinstance(reply, EventStream):
                async with aclosing(reply.batches):
                    await self._stream(reply, first, headers, deadline, send)
            elif len(opening) == 1:
                response = Response(opening[0], 200, headers)
                await response(request.scope, request.receive, send)
            else:
                await begin_response(headers, send)
                await send_all(chain(opening, writes), send)
                await send({"type": "http.response.body", "body": b""})

    async def _call(self, endpoint: Endpoint, body: Any) -> tuple[Any, Iterable[Any]]:
        """Returns the handler's reply, and a stream's first events. A request whose scores an
        update has interrupted begins again, so that they are all of one version."""
        while True:
            try:
                reply = await endpoint.handler(body, self.service)
                return reply, await anext(reply.batches) if isinstance(reply, EventStream) else []
            except RequestError as error:
                if error.code != WEIGHTS_CHANGED:
                    raise

    async def _read(self, request: Request) -> tuple[Json, int]:
        settings = self.service.settings
        raw = await _read_body(request, settings.max_body_bytes)
        size = len(raw) // _BYTES_PER_VALUE
        raw = raw or (b"{}" if self.endpoint.is_control else b"")
        data = await off_loop_if_large(size, lambda: parse_object(raw, settings.max_json_depth))
        return {**request.query_params, **data} if self.endpoint.is_control else data, size

    def _validate(self, endpoint: Endpoint, data: Json) -> Body:
        assert endpoint.schema is not None
        unknown = list(islice(endpoint.schema.unknown_fields(data), _IGNORED_FIELDS))
        if unknown and self.service.settings.strict_openai:
            name = unknown[0][:64]
            raise RequestError(f"Unknown field `{name}`.", name, code="unknown_parameter")
        body = validate(endpoint.schema, data, self.service.settings)
        ignored = dict.fromkeys(chain(unknown, body.ignored_inside(data)))
        current_request().ignored += islice(ignored, _IGNORED_FIELDS)
        return body

    async def _stream(
        self,
        stream: EventStream[Any],
        first: Iterable[Any],
        headers: dict[str, str],
        deadline: float,
        send: Send,
    ) -> None:
        headers |= {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        await begin_response(headers, send)
        events: Iterable[Any] | None = first
        ending = b""
        while events is not None:
            await send_all(as_events(events, stream.names_events), send)
            try:
                async with asyncio.timeout_at(deadline):
                    events = await anext(stream.batches, None)
            except Exception as raised:
                error = self._as_request_error(raised)
                current_request().status = error.status
                event = (stream.format_error or self.endpoint.format_error)(error)
                ending = b"".join(as_events([event], stream.names_events))
                break
        ending += b"data: [DONE]\n\n" if stream.ends_with_done else b""
        await send({"type": "http.response.body", "body": ending})

    def _as_request_error(self, error: Exception) -> RequestError:
        if isinstance(error, RequestError):
            return error
        if isinstance(error, TimeoutError):
            seconds = self.service.settings.request_timeout
            message = f"The request was not finished within its deadline of {seconds:g} seconds."
            for model in self.service.models.values():
                if model.weights is not None and model.weights.was_paused:
                    message += f" The model {model.name!r} is paused; POST /resume ends that."
            return RequestError(message, status=503, code="deadline_exceeded")
        logger.error("Request %s failed unexpectedly.", current_request().id, exc_info=error)
        return RequestError(f"Internal error ({type(error).__name__}).", status=500)


async def _expire_on_disconnect(receive: Receive, hang_up: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    hang_up.reschedule(0)


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = RequestError(f"The request body is over the limit of {limit} bytes.", status=413)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > limit:
                raise too_large
            chunks.append(chunk)
    except ClientDisconnect as error:
        raise RequestError("The connection closed before the body was complete.") from error
    return b"".join(chunks)
