"""The fields that constrain output."""

from collections.abc import Iterator
from typing import Any, Literal

import orjson
from pydantic import ConfigDict, Field

from logprobe_workers.json_schema.checks import unenforced_keywords
from logprobe_workers.messages.errors import RequestError, invalid
from logprobe_workers.messages.jobs import Grammar
from serve_app.api.http.body import Fields
from serve_app.api.replies.lazy_json import Json

ANY_OBJECT = '{"type":"object"}'


class JsonSchema(Fields):
    definition: Json = Field(alias="schema")
    strict: bool = False

    without_effect = frozenset({"name", "description"})

    def ignored_inside(self, data: Json) -> Iterator[str]:
        return unenforced("schema", self.definition)


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: Json | str | None = Field(None, alias="schema")  # llama.cpp's place for it

    def ignored_inside(self, data: Json) -> Iterator[str]:
        yield from super().ignored_inside(data)
        if self.definition is not None and self.type == "text":
            yield "schema"


class StructuredOutputs(Fields):
    # Any other key is a constraint or an option of one: ignoring it would change the result.
    model_config = ConfigDict(extra="forbid")

    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    regex: str | None = None
    schema_: Json | str | None = Field(None, alias="json")
    json_object: bool = False


def unenforced(field: str, schema: Any) -> Iterator[str]:
    """Names, for `x-ignored-fields`, the keywords that a schema without `strict` passes over."""
    return (f"{field}.{keyword}" for keyword in unenforced_keywords(schema))


def content_grammar(
    kind: str, schema: Json | str | None, is_strict: bool, param: str
) -> Grammar | None:
    """The grammar of one of OpenAI's formats. `json_object` may come without a schema."""
    if kind == "text":
        return None
    is_any = kind == "json_object" and not schema
    source = ANY_OBJECT if is_any else grammar_source(schema)
    return Grammar("json", source, param, is_strict=is_strict and not is_any, is_for_content=True)


def format_grammar(given: ResponseFormat | None, param: str) -> Grammar | None:
    if given is None:
        return None
    named = given.json_schema if given.type == "json_schema" else None
    if (schema := (named or given).definition) is None and given.type == "json_schema":
        raise invalid(f"{param}.json_schema", "is required")
    return content_grammar(given.type, schema, named is None or named.strict, param)


def to_grammar(
    of_format: Grammar | None, structured: StructuredOutputs | None, prefix: str = ""
) -> Grammar | None:
    """The one constraint that a body has, in its format or in `structured_outputs`."""
    grammars, param = [of_format] if of_format else [], f"{prefix}structured_outputs"
    if structured is not None:
        sources = [
            ("choice", structured.choice),
            ("regex", structured.regex),
            ("json", structured.schema_),
            ("json", ANY_OBJECT if structured.json_object else None),
        ]
        grammars += [Grammar(k, grammar_source(s), param) for k, s in sources if s is not None]
    if len(grammars) > 1:
        fields = " and ".join(dict.fromkeys(f"`{grammar.param}`" for grammar in grammars))
        raise RequestError(f"Give one constraint only; there are several in {fields}.", param)
    return grammars[0] if grammars else None


def grammar_source(source: object) -> str:
    return source if isinstance(source, str) else orjson.dumps(source).decode()
