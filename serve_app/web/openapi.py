"""The OpenAPI document, generated from the table of routes."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter
from starlette.routing import compile_path

from serve_app import __version__
from serve_app.api.http.endpoint import Endpoint
from serve_app.api.replies.entries import Json
from serve_app.web.replies.openai import OpenaiError
from serve_app.web.replies.table import ERRORS, REPLIES

_DESCRIPTION = (
    "A language model's exact probabilities. `logprob` is always the model's own distribution, in "
    "nats, before any sampler. In a request, an optional field may be null, which means absent. "
    "The schema of a `text/event-stream` is that of each event's data."
)
_UNAVAILABLE = "An error. A server that is still starting answers in OpenAI's shape on every route."


class _Schemas:
    """Made in one pass, so that a type which several routes share is defined once."""

    def __init__(self, kinds: Iterable[Any]) -> None:
        self._schemas, definitions = TypeAdapter.json_schemas(
            [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(kinds) if kind],
            ref_template="#/components/schemas/{model}",
        )
        self.definitions: Json = definitions.get("$defs", {})

    def content(self, kinds: Iterable[object], media_type: str = "application/json") -> Json:
        """Any of the `kinds` that are not None."""
        own = [self._schemas[kind, "validation"] for kind in dict.fromkeys(kinds) if kind]
        if len(own) > 1:
            own = [{"anyOf": [part for schema in own for part in schema.get("anyOf", [schema])]}]
        return {media_type: {"schema": own[0]}} if own else {}


def describe(endpoints: list[Endpoint]) -> Json:
    dialects = [own for endpoint in endpoints for own in _dialects(endpoint)]
    schemas = _Schemas([OpenaiError, *(kind for own in dialects for kind in _kinds(own))])
    paths: dict[str, Json] = defaultdict(dict)
    for endpoint in endpoints:
        for path in endpoint.paths:
            _, template, parameters = compile_path(path)
            operation = _operation(endpoint, template, list(parameters), schemas)
            paths[template][endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "logprobe", "version": __version__, "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "schemas": schemas.definitions,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"apiKey": []}],  # a key is needed only if the server was given one
    }


def _dialects(endpoint: Endpoint) -> list[Endpoint]:
    return [endpoint, *(_dialects(endpoint.twin[1]) if endpoint.twin else [])]


def _kinds(endpoint: Endpoint) -> list[object]:
    replies = REPLIES[endpoint.handler]
    return [endpoint.schema, replies.json, replies.event, ERRORS[endpoint.format_error]]


def _operation(endpoint: Endpoint, path: str, parameters: list[str], schemas: _Schemas) -> Json:
    summary, _, details = (inspect.getdoc(endpoint.handler) or "").partition("\n\n")
    operation: Json = {
        "operationId": "_".join([endpoint.method.lower(), *re.findall(r"\w+", path)]),
        "summary": " ".join(summary.split()),
        "responses": _responses(_dialects(endpoint), schemas),
    }
    if details:
        operation["description"] = details
    if parameters:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in parameters
        ]
    if body := schemas.content(own.schema for own in _dialects(endpoint)):
        operation["requestBody"] = {"required": True, "content": body}
    return operation


def _responses(dialects: list[Endpoint], schemas: _Schemas) -> Json:
    replies = [REPLIES[own.handler] for own in dialects]
    errors = [ERRORS[own.format_error] for own in dialects]
    content = schemas.content(own.json for own in replies)
    content |= schemas.content((own.event for own in replies), "text/event-stream")
    content |= {
        name: {"schema": schema} for own in replies for name, schema in own.documents.items()
    }
    responses = {"200": {"description": "The reply.", "content": content}}
    if OpenaiError not in errors:
        starting = schemas.content([*errors, OpenaiError])
        responses["503"] = {"description": _UNAVAILABLE, "content": starting}
    return responses | {"default": {"description": "An error.", "content": schemas.content(errors)}}
