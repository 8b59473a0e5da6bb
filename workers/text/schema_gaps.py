"""What is wrong with a JSON schema, and which of its keywords a grammar cannot enforce."""

from collections.abc import Iterator
from typing import Any

_UNENFORCED = frozenset(
    {
        *("uniqueItems", "contains", "minContains", "maxContains", "propertyNames", "not"),
        *("if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
        *("unevaluatedItems", "unevaluatedProperties"),
    }
)
_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)
_HEX = "[0-9a-f]"
_UUIDS = {  # pydantic's names
    f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
    for n in range(1, 9)
}


_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_SHAPES: dict[str, tuple[type, type | tuple[type, ...], str]] = {
    **dict.fromkeys(("properties", "$defs"), (dict, (dict, bool), "an object of schemas")),
    **dict.fromkeys(("anyOf", "allOf", "oneOf"), (list, (dict, bool), "a list of schemas")),
    "required": (list, str, "a list of names"),
    "enum": (list, object, "a list"),
}


def schema_fault(schema: Any) -> str | None:
    """Only what is wrong in every draft since the fourth, for clients write in all of them."""
    for inner in _schemas(schema):
        types = inner.get("type", [])
        for name in types if isinstance(types, list) else [types]:
            if name not in _TYPES:
                return f"{str(name)[:40]!r} is no type"
        if not isinstance(inner.get("items", {}), dict | bool | list):
            return "`items` must be a schema"
        for keyword in inner.keys() & _SHAPES:
            (outer, each, wording), value = _SHAPES[keyword], inner[keyword]
            items = value.values() if isinstance(value, dict) else value
            if not (isinstance(value, outer) and all(isinstance(item, each) for item in items)):
                return f"`{keyword}` must be {wording}"
    return None


def unenforced_keywords(schema: Any) -> list[str]:
    return sorted({keyword for inner in _schemas(schema) for keyword in _gaps(inner)})


def make_enforceable(schema: Any) -> bool:
    """Returns whether it has changed anything."""
    changed = False
    for inner in _schemas(schema):
        dropped = _gaps(inner) + ["uniqueItems"] * (inner.get("uniqueItems") is False)
        if "format" not in dropped and (pattern := _UUIDS.get(str(inner.get("format")))):
            inner["pattern"] = pattern
            dropped.append("format")
        for keyword in dropped:
            del inner[keyword]
        changed |= bool(dropped)
    return changed


def _gaps(schema: dict[str, Any]) -> list[str]:
    gaps = [keyword for keyword in schema if keyword in _UNENFORCED]
    if schema.get("uniqueItems") is False:
        gaps.remove("uniqueItems")
    if isinstance(name := schema.get("format"), str) and name not in _FORMATS:
        gaps += [] if name in _UUIDS and "pattern" not in schema else ["format"]
    return gaps


def _schemas(root: Any) -> Iterator[dict[str, Any]]:
    pending = [root]
    while pending:
        if isinstance(schema := pending.pop(), list):
            pending += schema
        elif isinstance(schema, dict):
            yield schema
            for name in ("properties", "patternProperties", "$defs", "definitions"):
                pending += schema[name].values() if isinstance(schema.get(name), dict) else ()
            for name in ("items", "prefixItems", "additionalItems", "additionalProperties"):
                pending.append(schema.get(name))
            pending += map(schema.get, ("anyOf", "allOf", "oneOf"))
