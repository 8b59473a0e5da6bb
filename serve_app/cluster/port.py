"""The launcher's listening socket, which it shares with the ingress replicas.

They serve HTTP on it themselves. Serve's proxy would cost a hop, and would buffer without bound
what a slow client has not read. The socket outlives each replica, so a connection that arrives
between two of them waits. Each replica keeps a control connection to the launcher: the launcher
closes its side to say "drain", and the replica closes the other once it has drained.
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
        self._controls: list[socket.socket] = []
        self._is_draining = False
        self._lock = threading.Lock()
        self._answer_until_shared()

    def share_at(self, path: Path) -> None:
        listener = socket.create_server(str(path), family=socket.AF_UNIX)
        path.chmod(0o600)
        threading.Thread(target=self._share, args=[listener], daemon=True).start()

    def drain(self, seconds: float) -> bool:
        """Tells the replicas to finish their requests, and returns whether all did in time."""
        deadline = time.monotonic() + seconds
        with self._lock:
            self._is_draining = True
        for control in self._controls:
            with contextlib.suppress(OSError):  # its replica has gone
                control.shutdown(socket.SHUT_WR)
        try:
            for control in self._controls:
                control.settimeout(max(deadline - time.monotonic(), 0.001))
                with contextlib.suppress(ConnectionError):
                    control.recv(1)
        except TimeoutError:
            return False
        return True

    def close(self) -> None:
        self._placeholder.should_exit = True
        self._socket.close()

    def _answer_until_shared(self) -> None:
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
        self._placeholder = uvicorn.Server(config)
        serving = self._placeholder.serve([self._socket.dup()])
        self._thread = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        self._thread.start()

    def _share(self, listener: socket.socket) -> None:
        while True:
            control, _ = listener.accept()
            self._placeholder.should_exit = True
            self._thread.join()
            with self._lock, contextlib.suppress(OSError):
                if not self._is_draining:
                    socket.send_fds(control, [b"."], [self._socket.fileno()])
                    control.setblocking(False)
                    self._controls = [*filter(_is_open, self._controls), control]


def _is_open(control: socket.socket) -> bool:
    try:
        return bool(control.recv(1))
    except OSError as error:
        return isinstance(error, BlockingIOError)
