"""An ingress replica's own HTTP server, on the socket that the launcher shares (see `port`)."""

import asyncio
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass

import uvicorn
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.planning.service import IngressState

_KEEP_ALIVE_SECONDS = 90  # as at Serve's proxy
_GRACE_SECONDS = 2  # for busy connections, before those that are idle are closed


@dataclass(frozen=True)
class SharedPort:
    path: str  # of the Unix socket over which the launcher passes its listening socket
    application: str
    route_prefix: str
    on_loopback: bool = True
    weights_folder: str | None = None  # which all of the server's processes can reach


class Listener:
    def __init__(
        self,
        app: ASGIApp,
        port: SharedPort,
        state: IngressState,
        is_overloaded: Callable[[], bool],
    ) -> None:
        self._app = app
        self._port = port
        self._state = state
        self._is_overloaded = is_overloaded
        self._is_closing = False
        # It would log every malformed request, and every reply that a reader did not wait for.
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
        config = uvicorn.Config(
            self,
            access_log=False,
            backlog=4096,
            lifespan="off",
            log_config=None,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ws="none",
        )
        self._server = uvicorn.Server(config)

    async def start(self) -> None:
        control = socket.socket(socket.AF_UNIX)
        control.connect(self._port.path)
        _, [descriptor], _, _ = await asyncio.to_thread(socket.recv_fds, control, 1, 1)
        self._serving = asyncio.create_task(self._server.serve([socket.socket(fileno=descriptor)]))
        self._draining = asyncio.create_task(self._drain_when_told(control))

    async def shut_down(self) -> None:
        """Finishes this replica's requests, and leaves new ones to the others."""
        self._is_closing = True
        for server in self._server.servers:
            server.close()
        await asyncio.sleep(_GRACE_SECONDS)
        await self._stop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_unfinished = False

        async def with_headers(message: Message) -> None:
            nonlocal is_unfinished
            if message["type"] == "http.response.start":
                added = [pair for pair in scope["headers"] if pair[0] == b"x-request-id"][:1]
                # A kept connection would stay with this replica, however idle the others are.
                if self._is_closing or self._state.is_draining or self._is_overloaded():
                    added.append((b"connection", b"close"))
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)
            is_unfinished = message.get("more_body", message["type"] == "http.response.start")

        scope["root_path"] = self._port.route_prefix.rstrip("/")
        await self._route(scope["path"], scope["root_path"])(scope, receive, with_headers)
        if is_unfinished:
            self._abort(scope)

    def _abort(self, scope: Scope) -> None:
        """Resets a connection, or uvicorn and any drain would wait until its bytes are read."""
        for connection in [*self._server.server_state.connections]:
            if getattr(connection, "scope", None) is scope:
                connection.transport.abort()

    def _route(self, path: str, prefix: str) -> ASGIApp:
        """Returns the application, or the reply that Serve's proxy would give by itself."""
        if path in ("/-/healthz", "/-/routes"):
            if self._state.is_draining:
                return PlainTextResponse("This node is being drained.", 503)
            routes = {self._port.route_prefix: self._port.application}
            return JSONResponse(routes) if path == "/-/routes" else PlainTextResponse("success")
        if not f"{path}/".startswith(f"{prefix}/"):
            return PlainTextResponse(f"Not found. This server's routes begin with {prefix}.", 404)
        return self._app

    async def _drain_when_told(self, control: socket.socket) -> None:
        with control:
            control.setblocking(False)
            await asyncio.get_running_loop().sock_recv(control, 1)
            self._state.is_draining = True
            while self._state.requests:  # noqa: ASYNC110  # no request pays for an event
                await asyncio.sleep(0.05)
            await self._stop()

    async def _stop(self) -> None:
        self._server.should_exit = True
        await asyncio.shield(self._serving)
