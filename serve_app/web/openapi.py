"""The OpenAPI document, generated from the table of routes."""

import inspect
import re
from collections import defaultdict

from pydantic.json_schema import models_json_schema
from starlette.routing import compile_path

from serve_app import __version__
from serve_app.api.fields.body import Body
from serve_app.api.http.endpoint import Endpoint
from serve_app.api.pipeline.entries import Json

_DESCRIPTION = (
    "A language model's exact probabilities. `logprob` is always the model's own distribution, in "
    "nats, before any sampler. An optional field may be null, which means absent."
)


def describe(endpoints: list[Endpoint]) -> Json:
    bodies = dict.fromkeys(body for endpoint in endpoints for body in _bodies(endpoint))
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, Json] = defaultdict(dict)
    for endpoint in endpoints:
        own = [references[body, "validation"] for body in _bodies(endpoint)]
        body = {"anyOf": own} if len(own) > 1 else next(iter(own), None)
        for path in endpoint.paths:
            _, template, parameters = compile_path(path)
            operation = _operation(endpoint, template, list(parameters), body)
            paths[template][endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "logprobe", "version": __version__, "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "schemas": definitions.get("$defs", {}),
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"apiKey": []}],  # a key is needed only if the server was given one
    }


def _bodies(endpoint: Endpoint) -> list[type[Body]]:
    own = [endpoint.schema] if endpoint.schema else []
    return own + (_bodies(endpoint.twin[1]) if endpoint.twin else [])


def _operation(endpoint: Endpoint, path: str, parameters: list[str], body: Json | None) -> Json:
    summary, _, details = (inspect.getdoc(endpoint.handler) or "").partition("\n\n")
    reply: Json = {"application/json": {}}
    fields = endpoint.schema.model_fields if endpoint.schema else {}
    if "stream" in fields:
        reply["text/event-stream"] = {}
    operation: Json = {
        "operationId": "_".join([endpoint.method.lower(), *re.findall(r"\w+", path)]),
        "summary": " ".join(summary.split()),
        "responses": {
            "200": {"description": "The reply.", "content": reply},
            "default": {"description": "An error.", "content": {"application/json": {}}},
        },
    }
    if details:
        operation["description"] = details
    if parameters:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in parameters
        ]
    if body:
        content = {"application/json": {"schema": body}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation
