"""The OpenAPI document, generated from the table of routes."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode
from starlette.routing import compile_path

from serve_app import __version__
from serve_app.api.http.body import Body
from serve_app.api.http.endpoint import Document, Endpoint, EventStream, Upload
from serve_app.api.http.errors import OpenaiError
from serve_app.api.replies.lazy_json import Json

_DESCRIPTION = (
    "A language model's exact probabilities. `logprob` is always the model's own distribution, in "
    "nats, before any sampler. In a request, an optional field may be null, which means absent. "
    "The schema of a `text/event-stream` is that of each event's data."
)
_UNAVAILABLE = "An error. A server that is still starting answers in OpenAI's shape on every route."


class _Schemas:
    """The schemas of some types, made in one pass so that what they share is defined once."""

    def __init__(self, kinds: Iterable[Any]) -> None:
        self._schemas, definitions = TypeAdapter.json_schemas(
            [(kind, _mode(kind), TypeAdapter(kind)) for kind in dict.fromkeys(kinds) if kind],
            ref_template="#/components/schemas/{model}",
        )
        self.definitions: Json = definitions.get("$defs", {})

    def content(self, kinds: Iterable[object], media_type: str = "application/json") -> Json:
        """Describes content that is of any of the `kinds` which are not None."""
        found = [self._schemas[kind, _mode(kind)] for kind in dict.fromkeys(kinds) if kind]
        if len(found) > 1:
            found = [{"anyOf": [part for one in found for part in one.get("anyOf", [one])]}]
        return {media_type: {"schema": found[0]}} if found else {}


def _mode(kind: object) -> JsonSchemaMode:
    """A body is described as it is read, and a reply as it is written."""
    return "validation" if isinstance(kind, type) and issubclass(kind, Body) else "serialization"


class _Replies:
    """The types that a route's dialects answer with, from their functions' annotations."""

    def __init__(self, endpoint: Endpoint) -> None:
        dialects = [endpoint, *([endpoint.alternative[1]] if endpoint.alternative else [])]
        self.bodies = [dialect.schema for dialect in dialects]
        self.errors = [get_type_hints(dialect.format_error)["return"] for dialect in dialects]
        kinds = [kind for dialect in dialects for kind in _returned(dialect.handler)]
        self.events = [get_args(kind)[0] for kind in kinds if get_origin(kind) is EventStream]
        self.documents = [kind for kind in kinds if kind in Document.__subclasses__()]
        self.json = [
            k for k in kinds if get_origin(k) is not EventStream and k not in self.documents
        ]


def _returned(handler: Any) -> tuple[Any, ...]:
    if (kind := get_type_hints(handler).get("return")) is None:
        raise TypeError(f"{handler.__name__} does not say what it returns")
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def describe(endpoints: list[Endpoint]) -> Json:
    replies = list(map(_Replies, endpoints))
    schemas = _Schemas(kind for r in replies for kind in (*r.bodies, *r.json, *r.events, *r.errors))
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


def _operation(endpoint: Endpoint, path: str, parameters: list[str], schemas: _Schemas) -> Json:
    replies = _Replies(endpoint)
    summary, _, details = (inspect.getdoc(endpoint.handler) or "").partition("\n\n")
    operation: Json = {
        "operationId": "_".join([endpoint.method.lower(), *re.findall(r"\w+", path)]),
        "summary": " ".join(summary.split()),
        "responses": _responses(replies, schemas),
    }
    if details:
        operation["description"] = details
    if parameters:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in parameters
        ]
    if body := schemas.content(replies.bodies):
        operation["requestBody"] = {"required": True, "content": body}
    elif endpoint.takes is Upload:
        operation["requestBody"] = {"required": True, "content": {"application/octet-stream": {}}}
    return operation


def _responses(replies: _Replies, schemas: _Schemas) -> Json:
    content = schemas.content(replies.json) | schemas.content(replies.events, "text/event-stream")
    for document in replies.documents:
        media_type, description = document.media_type.partition(";")[0], inspect.getdoc(document)
        content[media_type] = {
            "schema": {"contentMediaType": media_type, "description": description}
        }
    responses = {"200": {"description": "The reply.", "content": content}}
    if OpenaiError not in replies.errors:
        starting = schemas.content([*replies.errors, OpenaiError])
        responses["503"] = {"description": _UNAVAILABLE, "content": starting}
    errors = schemas.content(replies.errors)
    return responses | {"default": {"description": "An error.", "content": errors}}
