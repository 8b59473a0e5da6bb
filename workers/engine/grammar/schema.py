"""Keeps generated JSON to the keys and the very integers that its schema lists.

JSON Schema allows any other key unless `additionalProperties` forbids it. A schema made from a
pydantic class does not, and a small model then invents keys until its tokens run out.
"""

import json
import re
from decimal import Decimal
from typing import Any

import orjson

from workers.text.schema_gaps import make_enforceable

# With one of these anywhere, closing an object could make a schema unsatisfiable, or looser.
_ENTANGLING = frozenset(
    {"allOf", "oneOf", "not", "if", "dependentSchemas", "dependentRequired", "patternProperties"}
)
_OPENING = frozenset(
    {"additionalProperties", "unevaluatedProperties", "minProperties", "const", "enum"}
)
_REFERRING = frozenset({"$ref", "anyOf"})
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
)
_TABLES = ("$defs", "definitions")
_WALKED_TARGET = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")


def close_objects(source: str) -> str:
    """Whatever fits the returned schema also fits `source`."""
    root = _parse(source)
    pending: list[Any] = [root]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        if _is_entangled(schema):
            return source
        pending += [schema.get("items"), schema.get("additionalProperties")]
        for name in ("properties", *_TABLES):
            pending += schema[name].values() if isinstance(schema.get(name), dict) else ()
        for name in ("anyOf", "prefixItems"):
            pending += schema[name] if isinstance(schema.get(name), list) else ()
        if _lists_its_keys(schema):
            schema["additionalProperties"] = False
    try:
        return json.dumps(root, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        return source


def enforceable(source: str) -> str:
    """Without the keywords that llguidance would refuse. The ingress has named them."""
    root = _parse(source)
    try:
        return json.dumps(root, ensure_ascii=False) if make_enforceable(root) else source
    except RecursionError:
        return source


def check_literals(source: str) -> None:
    """llguidance holds numbers as doubles, and would force a neighbour of a long integer."""
    pending: list[tuple[Any, bool]] = [(_parse(source), False)]
    while pending:
        value, is_literal = pending.pop()
        if isinstance(value, list):
            pending += [(item, is_literal) for item in value]
        elif isinstance(value, dict):
            for key, item in value.items():
                if is_literal or key in ("const", "enum"):
                    pending.append((item, True))
                elif key in ("properties", *_TABLES) and isinstance(item, dict):
                    pending.append((list(item.values()), False))
                elif key not in _ANNOTATIONS:
                    pending.append((item, False))
        elif is_literal and type(value) is int and Decimal(repr(float(value))) != value:
            raise ValueError(f"{value} has too many digits to be generated; make it a string.")


def _parse(source: str) -> Any:
    """orjson is strict about what is JSON, but rounds integers beyond 64 bits."""
    orjson.loads(source)
    try:
        return json.loads(source)
    except RecursionError as error:
        raise ValueError("it is nested too deeply.") from error


def _is_entangled(schema: dict[str, Any]) -> bool:
    """Whether two schemas may apply to one value here, or in a place that the walk passes by."""
    keywords = schema.keys() - _ANNOTATIONS - set(_TABLES)
    return (
        bool(keywords & _ENTANGLING)
        or (bool(keywords & _REFERRING) and len(keywords) > 1)
        or isinstance(schema.get("items"), list)
        or not _WALKED_TARGET.fullmatch(str(schema.get("$ref", "#")))
    )


def _lists_its_keys(schema: dict[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(listed, dict)
        and bool(listed)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and not schema.keys() & _OPENING
    )
