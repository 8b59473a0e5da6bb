"""What is served for people to read: the page, its files and `/openapi.json`."""

from functools import cache
from pathlib import Path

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
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def routes(endpoints: list[Endpoint]) -> list[BaseRoute]:
    document = cache(lambda: describe(endpoints))

    def openapi(_: Request) -> Response:  # not async, so that it is first built on a thread
        return JSONResponse(document())  # orjson cannot write bounds beyond 64 bits

    files = [_file_route(path, file) for path, file in _files().items()]
    return [*files, Route("/openapi.json", openapi)]


def is_public(path: str) -> bool:
    """Whether a GET of `path` needs no API key: the page must load before it can ask for one."""
    return path in _files()


@cache
def _files() -> dict[str, Path]:
    return {
        "/" if file.name == "index.html" else f"/static/{file.name}": file
        for file in sorted(_STATIC.iterdir())
        if file.suffix in _MEDIA_TYPES
    }


def _file_route(path: str, file: Path) -> Route:
    content = file.read_bytes()

    async def send_file(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return Route(path, send_file)
