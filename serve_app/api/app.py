"""The Starlette application."""

from dataclasses import replace
from functools import partial
from typing import Protocol

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from logprobe_workers.messages.errors import RequestError
from serve_app.api.http.access import Guard, check_host, check_key, check_origin
from serve_app.api.http.backlog import LimitedClient, RequestBacklog
from serve_app.api.http.endpoint import Endpoint
from serve_app.api.http.errors import error_response
from serve_app.api.http.metrics import CONTENT_TYPE, Metrics
from serve_app.api.http.request_handler import EndpointApp
from serve_app.api.http.request_log import RequestLog, current_request
from serve_app.api.planning.service import Service
from serve_app.api.routes import endpoints
from serve_app.settings import Settings


class Pages(Protocol):
    """What is served beside the API, for people to read."""

    def routes(self, endpoints: list[Endpoint]) -> list[BaseRoute]: ...

    def is_public(self, path: str) -> bool: ...


def create_app(
    service: Service, pages: Pages, metrics: Metrics | None = None, on_loopback: bool = True
) -> Starlette:
    settings, metrics = service.settings, metrics or Metrics()
    waits, most_tokens = settings.wait_when_full, settings.max_backlog_tokens
    models = {
        name: replace(model, workers=LimitedClient(model, most_tokens, metrics, waits))
        for name, model in service.models.items()
    }
    service = replace(service, models=models)
    backlog = RequestBacklog(service.state, settings.max_backlog_requests, metrics, waits)

    async def scrape(_: Request) -> Response:
        current_request().route = "/metrics"
        return Response(await metrics.render(), media_type=CONTENT_TYPE)

    table = endpoints(settings)
    routes: list[BaseRoute] = [
        Route(path, EndpointApp(endpoint, service, backlog), methods=[endpoint.method])
        for endpoint in table
        for path in endpoint.paths
    ]
    routes += [Route("/metrics", scrape), *pages.routes(table)]
    return Starlette(
        routes=routes,
        middleware=_middleware(settings, metrics, routes, pages, on_loopback),
        exception_handlers={HTTPException: _no_such_route},
    )


def _middleware(
    settings: Settings, metrics: Metrics, routes: list[BaseRoute], pages: Pages, on_loopback: bool
) -> list[Middleware]:
    """Lists the layers, outermost first. CORS precedes the key, which a preflight lacks."""
    layers = [Middleware(RequestLog, metrics, errors_only=settings.log_requests == "errors")]
    if not settings.key and (on_loopback or settings.allowed_hosts):
        layers.append(Middleware(Guard, partial(check_host, settings.allowed_hosts), routes))
    layers.append(Middleware(Guard, partial(check_origin, settings.allowed_origins), routes))
    if settings.allowed_origins:
        layers.append(
            Middleware(
                CORSMiddleware,
                allow_origins=settings.allowed_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["retry-after", "x-ignored-fields", "x-request-id"],
            )
        )
    if key := settings.key:
        check = partial(check_key, key.get_secret_value(), partial(_is_public, pages))
        layers.append(Middleware(Guard, check, routes))
    return layers


def _is_public(pages: Pages, path: str) -> bool:
    return path in ("/health", "/v1/health", "/health_generate", "/ready") or pages.is_public(path)


async def _no_such_route(request: Request, raised: Exception) -> Response:
    assert isinstance(raised, HTTPException)
    message = f"{raised.detail}: {request.method} {request.scope['path'][:200]}"
    response = error_response(RequestError(message, status=raised.status_code))
    response.headers.update(raised.headers or {})
    return response
