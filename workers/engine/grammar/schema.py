"""Prepares a JSON schema for llguidance, so that what is generated surely fits it."""

import json
import re
from decimal import Decimal
from typing import Any

import orjson

from logprobe_workers.engine.grammar.bounds import rewrite_bounds
from logprobe_workers.engine.grammar.formats import CALENDAR
from logprobe_workers.json_schema.checks import make_enforceable, require_enforceable
from logprobe_workers.json_schema.traversal import subschemas

# With one of these anywhere, closing an object could make a schema unsatisfiable, or looser.
_INTERSECTING = frozenset(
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

_FORMAT_LIMITS: dict[str, list[dict[str, Any]]] = {
    **{name: [{"pattern": pattern}] for name, pattern in CALENDAR.items()},
    "hostname": [{"maxLength": 253}],  # llguidance's has any length
}


def prepared(source: str, strict_param: str | None = None) -> Any:
    """The schema to give llguidance. Whatever fits it also fits `source`, but for the keywords
    that no grammar enforces. With `strict_param` those are refused, in the name of that field."""
    root = _parse(source)
    check_literals(root)
    if strict_param is not None:
        require_enforceable(root, strict_param)
    make_enforceable(root)
    close_objects(root)
    return root


def tighten(root: Any) -> None:
    """Adds what llguidance needs in order to keep to the schema's bounds and formats."""
    for schema in list(subschemas(root)):
        if isinstance(further := schema.get("allOf", []), list):  # llguidance refuses any other
            added = [*rewrite_bounds(schema), *_FORMAT_LIMITS.get(str(schema.get("format")), ())]
            schema |= {"allOf": further + added} if added else {}


def has_open_keys(root: Any) -> bool:
    """Whether a key that is spelled with `\\u` could pass for another than a listed one."""
    return any(
        (schema.get("properties") or schema.get("patternProperties"))
        and schema.get("additionalProperties") is not False
        for schema in subschemas(root)
    )


def close_objects(root: Any) -> None:
    """Keeps each object to the keys that it lists, where that cannot change what else it means.

    JSON Schema allows any other key unless `additionalProperties` forbids it. A schema made from a
    pydantic class does not, and a small model then invents keys until its tokens run out.
    """
    pending, listing = [root], []
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        if _may_intersect(schema):
            return
        pending += [schema.get("items"), schema.get("additionalProperties")]
        for name in ("properties", *_TABLES):
            pending += schema[name].values() if isinstance(schema.get(name), dict) else ()
        for name in ("anyOf", "prefixItems"):
            pending += schema[name] if isinstance(schema.get(name), list) else ()
        listing += [schema] if _lists_its_keys(schema) else []
    for schema in listing:
        schema["additionalProperties"] = False


def check_literals(root: Any) -> None:
    """Refuses an integer that no double holds, since llguidance would force its neighbour."""
    pending: list[tuple[Any, bool]] = [(root, False)]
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
    """Validates with orjson, which is strict, and parses with json, which keeps long integers."""
    orjson.loads(source)
    return json.loads(source)


def _may_intersect(schema: dict[str, Any]) -> bool:
    """Whether two schemas may apply to one value here, or in a place that the walk passes by."""
    keywords = schema.keys() - _ANNOTATIONS - set(_TABLES)
    return (
        bool(keywords & _INTERSECTING)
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
