"""What is served for people to read: the page, its files and `/openapi.json`."""

import hashlib
import re
from functools import cache
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from serve_app.api.http.endpoint import Endpoint
from serve_app.web.openapi import describe

_STATIC = Path(__file__).with_name("static")
# The system's table of types is not trusted: browsers refuse a module served as text/plain.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_FOR_GOOD = _HEADERS | {"cache-control": "max-age=31536000, immutable"}


def routes(endpoints: list[Endpoint]) -> list[BaseRoute]:
    document = cache(lambda: describe(endpoints))

    def openapi(_: Request) -> Response:  # not async, so that it is first built on a thread
        return JSONResponse(document())  # orjson cannot write bounds beyond 64 bits

    files = [
        Route(path, _send_file) for path in ("/", "/static/{name}", "/static/{version}/{name}")
    ]
    return [*files, Route("/openapi.json", openapi)]


def is_public(path: str) -> bool:
    """Whether a GET of `path` needs no API key: the page must load before it can ask for one."""
    match = re.fullmatch(r"/static/(?:\w+/)?([^/]+)", path)
    return path == "/" or bool(match and match[1] in _files())


@cache
def _files() -> dict[str, bytes]:
    files = sorted(_STATIC.iterdir())
    return {file.name: file.read_bytes() for file in files if file.suffix in _MEDIA_TYPES}


@cache
def _version() -> str:
    return hashlib.sha256(b"\0".join(_files().values())).hexdigest()[:16]


async def _send_file(request: Request) -> Response:
    """Sends the page or one of its files. The page names these under a digest of them all, so a
    browser keeps them for good, and a reload is one request."""
    name = request.path_params.get("name", "index.html")
    if (content := _files().get(name)) is None:
        raise HTTPException(404)
    if name == "index.html":
        content = content.replace(b'="static/', f'="static/{_version()}/'.encode())
    # During a rolling update, a page may ask a replica that has another version.
    headers = _FOR_GOOD if request.path_params.get("version") == _version() else _HEADERS
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[Path(name).suffix])
