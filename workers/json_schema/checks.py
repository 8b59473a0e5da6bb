"""What is wrong with a JSON schema, and which of its keywords a grammar cannot enforce."""

from typing import Any

from logprobe_workers.json_schema.traversal import Schema, direct_types, subschemas
from logprobe_workers.messages.errors import RequestError

_UNENFORCED = frozenset(
    {
        *("uniqueItems", "contains", "minContains", "maxContains", "propertyNames", "not"),
        *("if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
        *("unevaluatedItems", "unevaluatedProperties"),
        *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
    }
)
_ENCODINGS = frozenset({"contentEncoding", "contentSchema"})  # which llguidance passes over
_ALWAYS_MET = (("uniqueItems", False), ("propertyNames", {"type": "string"}))  # Zod's records
_ANY_TEXT = frozenset({"password", "binary", "path"})  # formats that ask nothing of a string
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


def find_schema_error(schema: Any) -> str | None:
    """Describes what is invalid in every draft since the fourth, as clients use all of them."""
    for inner in subschemas(schema):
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
    """The keywords that a reply could break in spite of its grammar."""
    return sorted({keyword for inner in subschemas(schema) for keyword in _unenforced(inner)})


def require_enforceable(schema: Any, param: str) -> None:
    """Refuses a schema that promises more than a grammar can keep."""
    for inner in subschemas(schema):
        for keyword in _unenforced(inner):
            value = f": {str(inner[keyword])[:40]}" if keyword == "format" else ""
            raise RequestError(
                f"`{param}` has `{keyword}{value}`, which no grammar can enforce. Remove it, and "
                "check the reply for it yourself.",
                param,
            )


def make_enforceable(schema: Any) -> None:
    """Removes the keywords that llguidance would refuse, or puts others in their place."""
    for inner in subschemas(schema):
        for keyword in _UNENFORCED.intersection(inner):
            del inner[keyword]
        if (name := _string_format(inner)) is not None and name not in _FORMATS:
            del inner["format"]
            if name in _UUIDS:
                inner.setdefault("pattern", _UUIDS[name])


def _unenforced(schema: Schema) -> list[str]:
    found = [keyword for keyword in schema if keyword in _UNENFORCED or keyword in _ENCODINGS]
    found = [keyword for keyword in found if (keyword, schema[keyword]) not in _ALWAYS_MET]
    name = _string_format(schema)
    if name not in (None, *_FORMATS, *_ANY_TEXT) and (name not in _UUIDS or "pattern" in schema):
        found.append("format")
    if "json" in str(schema.get("contentMediaType")):
        found.append("contentMediaType")
    if _counts_free_keys(schema):
        found.append("minProperties")
    options = schema.get("x-guidance")  # llguidance's own, with which it skips what it cannot do
    if isinstance(options, dict) and (options.get("lenient") or options.get("coerce_one_of")):
        found.append("x-guidance")
    return found


def _string_format(schema: Schema) -> str | None:
    name = schema.get("format")
    return (
        name if isinstance(name, str) and "string" in (direct_types(schema) or ["string"]) else None
    )


def _counts_free_keys(schema: Schema) -> bool:
    """Whether `minProperties` could be met by writing a key twice, which a grammar would count."""
    least, required = schema.get("minProperties"), schema.get("required")
    fixed = len(required) if isinstance(required, list) else 0
    return isinstance(least, int) and least > fixed + 1
