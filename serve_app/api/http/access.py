"""The API key. Every path needs it unless it is named as public."""

import hashlib
import hmac
from collections.abc import Callable, Sequence

from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.api.http.endpoint import EndpointApp, json_response
from serve_app.api.http.errors import error_headers, openai_error
from serve_app.api.http.request_log import current_request
from serve_app.api.pipeline.entries import Json
from workers.messages.errors import RequestError


class RequireKey:
    def __init__(
        self, app: ASGIApp, key: str, routes: Sequence[BaseRoute], is_public: Callable[[str], bool]
    ) -> None:
        self._app = app
        self._digest = _digest(key.encode())
        self._routes = routes
        self._is_public = is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._may_pass(scope):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong; send it as `Authorization: Bearer KEY`."
        error = RequestError(message, status=401, code="invalid_api_key")
        spell: Callable[[RequestError], Json] = openai_error
        for route in self._routes:
            is_match = isinstance(route, Route) and route.matches(scope)[0] is Match.FULL
            if is_match and isinstance(target := getattr(route, "endpoint", None), EndpointApp):
                spell = target.endpoint.spell_error
                current_request().route = target.endpoint.paths[0]
                break
        await json_response(spell(error), error.status, error_headers(error))(scope, receive, send)

    def _may_pass(self, scope: Scope) -> bool:
        # A public page may share its path with a route that takes POST.
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        if scope["method"] in ("GET", "HEAD") and self._is_public(path):
            return True
        header = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        scheme, _, key = header.partition(b" ")
        is_right = hmac.compare_digest(_digest(key.strip()), self._digest)
        return is_right and scheme.lower() == b"bearer"


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the comparison's time does not tell the key's."""
    return hashlib.sha256(key).digest()
