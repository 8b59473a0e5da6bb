"""The request fields that constrain output."""

from collections.abc import Iterator
from typing import Any, Literal

import orjson
from pydantic import ConfigDict, Field

from logprobe_workers.json_schema.checks import unenforced_keywords
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Grammar
from serve_app.api.fields.body import Fields, check_limit

_ANY_OBJECT = '{"type":"object"}'


class JsonSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False

    without_effect = frozenset({"name", "description"})

    def unknown_inside(self, data: dict[str, Any]) -> Iterator[str]:
        return unenforced("schema", self.definition)


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | str | None = Field(
        None, alias="schema"
    )  # llama.cpp's place for it

    def unknown_inside(self, data: dict[str, Any]) -> Iterator[str]:
        yield from super().unknown_inside(data)
        if self.definition is not None and self.type == "text":
            yield "schema"


class StructuredOutputs(Fields):
    # Any other key is a constraint or an option of one: ignoring it would change the result.
    model_config = ConfigDict(extra="forbid")

    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    regex: str | None = None
    schema_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False


def unenforced(field: str, schema: Any) -> Iterator[str]:
    """Names, for `x-ignored-fields`, the keywords that a schema without `strict` passes over."""
    return (f"{field}.{keyword}" for keyword in unenforced_keywords(schema))


def read_grammar(
    response_format: ResponseFormat | None, structured: StructuredOutputs | None, max_bytes: int
) -> Grammar | None:
    grammars = []
    if response_format is not None and response_format.type != "text":
        named = response_format.json_schema if response_format.type == "json_schema" else None
        schema = (named or response_format).definition
        if schema is None and response_format.type == "json_schema":
            raise RequestError("`response_format.json_schema` is required.", "response_format")
        is_any = response_format.type == "json_object" and not schema
        source = _ANY_OBJECT if is_any else _as_json(schema)
        is_strict = not is_any if named is None else named.strict  # OpenAI's form has a switch
        grammars.append(Grammar("json", source, "response_format", is_strict=is_strict))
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
