"""The launcher's listening socket, which it lends to the ingress replicas.

They serve HTTP on it themselves. Serve's proxy would cost a hop, and would buffer without bound
what a slow client has not read. The socket outlives each replica, so a connection that arrives
between two of them waits. Each replica keeps its line to the launcher: the launcher closes its
side to say "drain", and the replica its own once it has.
"""

import asyncio
import contextlib
import socket
import threading
import time
from pathlib import Path

import uvicorn
from starlette.responses import JSONResponse

from logprobe_workers.messages.errors import RequestError, StartupError
from serve_app.api.http.errors import openai_error
from serve_app.settings import is_loopback

_BACKLOG = 4096


class Port:
    def __init__(self, host: str, port: int, request_timeout: float) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        takes_both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        try:
            self._socket = socket.create_server(
                (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=takes_both
            )
        except OSError as error:
            reason = (error.strerror or str(error)).partition(" (")[0]
            raise StartupError(f"Cannot listen on {host}:{port}: {reason}.") from error
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # A closed connection waits until its last bytes are read, which may be never.
            milliseconds = int(min(1000 * max(request_timeout, 30), 2**31 - 1))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self.on_loopback = is_loopback(self._socket.getsockname()[0])
        self._lines: list[socket.socket] = []
        self._is_draining = False
        self._lock = threading.Lock()
        self._answer_until_lent()

    def lend_at(self, path: Path) -> None:
        desk = socket.create_server(str(path), family=socket.AF_UNIX)
        path.chmod(0o600)
        threading.Thread(target=self._lend, args=[desk], daemon=True).start()

    def drain(self, seconds: float) -> bool:
        """Returns whether every replica finished its requests in time."""
        deadline = time.monotonic() + seconds
        with self._lock:
            self._is_draining = True
        for line in self._lines:
            with contextlib.suppress(OSError):  # its replica has gone
                line.shutdown(socket.SHUT_WR)
        try:
            for line in self._lines:
                line.settimeout(max(deadline - time.monotonic(), 0.001))
                with contextlib.suppress(ConnectionError):
                    line.recv(1)
        except TimeoutError:
            return False
        return True

    def close(self) -> None:
        self._stand_in.should_exit = True
        self._socket.close()

    def _answer_until_lent(self) -> None:
        error = RequestError("The server is starting.", status=503, code="not_ready")
        headers = {"retry-after": "1", "connection": "close"}
        config = uvicorn.Config(
            JSONResponse(openai_error(error), error.status, headers),
            backlog=_BACKLOG,
            lifespan="off",
            log_config=None,
            timeout_graceful_shutdown=1,
            ws="none",
        )
        self._stand_in = uvicorn.Server(config)
        serving = self._stand_in.serve([self._socket.dup()])
        self._standing_in = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        self._standing_in.start()

    def _lend(self, desk: socket.socket) -> None:
        while True:
            line, _ = desk.accept()
            self._stand_in.should_exit = True
            self._standing_in.join()
            with self._lock, contextlib.suppress(OSError):
                if not self._is_draining:
                    socket.send_fds(line, [b"."], [self._socket.fileno()])
                    line.setblocking(False)
                    self._lines = [*filter(_is_open, self._lines), line]


def _is_open(line: socket.socket) -> bool:
    try:
        return bool(line.recv(1))
    except OSError as error:
        return isinstance(error, BlockingIOError)
