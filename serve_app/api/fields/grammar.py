"""The request fields that constrain output."""

from typing import Any, Literal

import orjson
from pydantic import ConfigDict, Field

from serve_app.api.fields.body import Fields, check_limit
from workers.messages.errors import RequestError
from workers.messages.jobs import Grammar

_ANY_OBJECT = '{"type":"object"}'


class JsonSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")

    without_effect = frozenset({"name", "description", "strict"})


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Fields):
    # Any other key is a constraint or an option of one: ignoring it would change the result.
    model_config = ConfigDict(extra="forbid")

    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    regex: str | None = None
    schema_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False


def read_grammar(
    response_format: ResponseFormat | None, structured: StructuredOutputs | None, max_bytes: int
) -> Grammar | None:
    grammars = []
    if response_format is not None and response_format.type == "json_object":
        grammars.append(Grammar("json", _ANY_OBJECT, "response_format"))
    if response_format is not None and response_format.type == "json_schema":
        if response_format.json_schema is None:
            raise RequestError("`response_format.json_schema` is required.", "response_format")
        schema = _as_json(response_format.json_schema.definition)
        grammars.append(Grammar("json", schema, "response_format"))
    if structured is not None:
        sources = [
            ("choice", structured.choice),
            ("regex", structured.regex),
            ("json", structured.schema_),
            ("json", _ANY_OBJECT if structured.json_object else None),
        ]
        grammars += [
            Grammar(kind, _as_json(source), "structured_outputs")
            for kind, source in sources
            if source is not None
        ]
    if len(grammars) > 1:
        raise RequestError(
            "Give one constraint only, in `response_format` or `structured_outputs`.",
            "structured_outputs",
        )
    for grammar in grammars:
        check_limit(len(grammar.source.encode()), max_bytes, grammar.param, "bytes")
    return grammars[0] if grammars else None


def _as_json(source: object) -> str:
    return source if isinstance(source, str) else orjson.dumps(source).decode()
