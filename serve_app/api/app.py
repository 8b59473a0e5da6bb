"""The Starlette application."""

from dataclasses import replace

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from serve_app import web
from serve_app.api.access import RequireKey
from serve_app.api.backlog import MeteredWorkers, RequestBacklog
from serve_app.api.endpoint import EndpointApp, json_response
from serve_app.api.errors import openai_error
from serve_app.api.metrics import CONTENT_TYPE, Metrics
from serve_app.api.request_log import RequestLog, current_request
from serve_app.api.routes import endpoints
from serve_app.api.service import Service
from serve_app.settings import Settings, key_from_environment
from workers.errors import RequestError


def create_app(service: Service, metrics: Metrics | None = None) -> Starlette:
    settings, metrics = service.settings, metrics or Metrics()
    models = {
        name: replace(model, workers=MeteredWorkers(model, settings.max_backlog_tokens, metrics))
        for name, model in service.models.items()
    }
    service = replace(service, models=models)
    backlog = RequestBacklog(settings.max_backlog_requests, metrics)

    async def scrape(_: Request) -> Response:
        current_request().route = "/metrics"
        return Response(await metrics.render(), media_type=CONTENT_TYPE)

    table = endpoints(settings)
    routes: list[BaseRoute] = [
        Route(path, EndpointApp(endpoint, service, backlog), methods=[endpoint.method])
        for endpoint in table
        for path in endpoint.paths
    ]
    routes += [Route("/metrics", scrape), *web.routes(table)]
    return Starlette(
        routes=routes,
        middleware=_middleware(settings, metrics, routes),
        exception_handlers={HTTPException: _no_such_route},
    )


def _middleware(settings: Settings, metrics: Metrics, routes: list[BaseRoute]) -> list[Middleware]:
    """Outermost first. A browser sends its preflight without the key, so CORS precedes it."""
    layers = [Middleware(RequestLog, metrics, errors_only=settings.log_requests == "errors")]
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
    # On a cluster the settings were made on another node, perhaps without the variable.
    if key := settings.api_key or key_from_environment():
        layers.append(Middleware(RequireKey, key.get_secret_value(), routes, _is_public))
    return layers


def _is_public(path: str) -> bool:
    return path == "/health" or web.is_public(path)


async def _no_such_route(request: Request, raised: Exception) -> Response:
    assert isinstance(raised, HTTPException)
    message = f"{raised.detail}: {request.method} {request.scope['path'][:200]}"
    error = RequestError(message, status=raised.status_code)
    return json_response(openai_error(error), error.status, raised.headers)
