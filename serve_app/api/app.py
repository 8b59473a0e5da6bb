"""The Starlette application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from serve_app.api.endpoint import EndpointApp, json_response
from serve_app.api.errors import openai_error
from serve_app.api.routes import endpoints
from serve_app.api.service import Service
from workers.errors import RequestError


def create_app(service: Service) -> Starlette:
    routes = [
        Route(path, EndpointApp(endpoint, service), methods=[endpoint.method])
        for endpoint in endpoints(service.settings)
        for path in endpoint.paths
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: Request, raised: Exception) -> Response:
    assert isinstance(raised, HTTPException)
    message = f"{raised.detail}: {request.method} {request.scope['path'][:200]}"
    error = RequestError(message, status=raised.status_code)
    return json_response(openai_error(error), error.status, raised.headers)
