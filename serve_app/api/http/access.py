"""Who may use the server: the checks of a request's host, origin and API key."""

import hashlib
import hmac
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from logprobe_workers.messages.errors import RequestError
from serve_app.api.http.errors import error_response, openai_error
from serve_app.api.http.request_handler import EndpointApp
from serve_app.api.http.request_log import current_request
from serve_app.settings import is_this_machine

Check = Callable[[Scope], RequestError | None]


class Guard:
    """Answers a request that fails `check` with the error, in the shape of its route."""

    def __init__(self, app: ASGIApp, check: Check, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._check = check
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (error := self._check(scope)) is None:
            await self._app(scope, receive, send)
            return
        format_error: Callable[[RequestError], object] = openai_error
        for route in self._routes:
            is_match = isinstance(route, Route) and route.matches(scope)[0] is Match.FULL
            if is_match and isinstance(target := getattr(route, "endpoint", None), EndpointApp):
                format_error = target.endpoint.format_error
                current_request().route = target.endpoint.paths[0]
                break
        await error_response(error, format_error)(scope, receive, send)


def check_host(allowed: Sequence[str], scope: Scope) -> RequestError | None:
    """Refuses a request under a foreign name. A site can point its own name at this machine (DNS
    rebinding), and the browser then lets its pages read the replies."""
    host = Headers(scope=scope).get("host", "localhost")  # browsers always send one
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        name = ""
    if is_this_machine(name) or any(fnmatchcase(name, known.lower()) for known in allowed):
        return None
    message = (
        f"This server has no API key, so it does not answer under the name {host[:256]!r}. "
        "Give it a key, or add the name to its `allowed_hosts`."
    )
    return RequestError(message, status=403, code="host_not_allowed")


def check_origin(allowed: Sequence[str], scope: Scope) -> RequestError | None:
    """Refuses a request from another site's page. CORS would only hide the reply: a browser sends
    a POST of plain text without asking first."""
    headers = Headers(scope=scope)
    origin = headers.get("origin")
    if origin is None or origin in allowed or "*" in allowed or _is_own(origin, headers):
        return None
    message = (
        f"Pages of {origin[:256]!r} may not call this server. "
        "Add that origin to its `allowed_origins`."
    )
    return RequestError(message, status=403, code="origin_not_allowed")


def _is_own(origin: str, headers: Headers) -> bool:
    # No page can set this header, and it stays true behind a proxy that rewrites `Host`. Browsers
    # send it only over TLS and to loopback.
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    # Either scheme, since a proxy may have ended TLS.
    host = headers.get("host", "").lower()
    return origin.lower() in (
        f"http://{host.removesuffix(':80')}",
        f"https://{host.removesuffix(':443')}",
    )


def check_key(key: str, is_public: Callable[[str], bool], scope: Scope) -> RequestError | None:
    """Refuses a request without the key, unless it reads a public path."""
    # A public page may share its path with a route that takes POST.
    path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
    if scope["method"] in ("GET", "HEAD") and is_public(path):
        return None
    header = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
    scheme, _, given = header.partition(b" ")
    is_right = hmac.compare_digest(_digest(given.strip()), _digest(key.encode()))
    if is_right and scheme.lower() == b"bearer":
        return None
    message = "The API key is missing or wrong; send it as `Authorization: Bearer KEY`."
    return RequestError(message, status=401, code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    """Hashes a key to a fixed length, so that the comparison's time does not tell its own."""
    return hashlib.sha256(key).digest()
