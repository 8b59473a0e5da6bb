"""Walks a JSON schema, follows its references, and says which types it allows."""

from collections.abc import Iterator
from itertools import chain
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_COMBINING = ("anyOf", "allOf", "oneOf")
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_TYPE_NAMES |= {dict: "object", type(None): "null"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}


def subschemas(root: Any, follows_references: bool = True) -> Iterator[Schema]:
    """Yields each schema within `root` once, and any other that a reference points to."""
    pending, seen = [root], set()
    while pending:
        if isinstance(schema := pending.pop(), list):
            pending += schema
        elif isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            for name in ("properties", "patternProperties", "$defs", "definitions"):
                pending += schema[name].values() if isinstance(schema.get(name), dict) else ()
            for name in ("items", "prefixItems", "additionalItems", "additionalProperties"):
                pending.append(schema.get(name))
            pending += map(schema.get, _COMBINING)
            pending.append(resolve_ref(schema, root) if follows_references else None)


def resolve_ref(schema: Schema, root: Any) -> Any:
    """What the schema's `$ref` points to within `root`, or None."""
    pointer = schema.get("$ref")
    if not isinstance(pointer, str) or not f"{pointer}/".startswith("#/"):
        return None
    target = root
    for step in unquote(pointer).split("/")[1:]:
        try:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yields the schema, and once each of those that it refers to or combines for one value."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(branch := pending.pop(), dict) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            combined = (branch[name] for name in _COMBINING if isinstance(branch.get(name), list))
            pending += reversed([resolve_ref(branch, root), *chain.from_iterable(combined)])


def types_of(schema: Any, root: Schema) -> list[str]:
    """The types that the schema names or implies, in their order; none if it is silent."""
    return list(dict.fromkeys(chain.from_iterable(map(direct_types, branches(schema, root)))))


def direct_types(schema: Schema) -> list[str]:
    """The types that the schema itself names or implies, without references or combinations."""
    if (declared := schema.get("type")) is not None:
        types = list(map(str, declared)) if isinstance(declared, list) else [str(declared)]
    elif (values := literals(schema)) is not None:
        types = [_TYPE_NAMES[type(value)] for value in values]
    else:
        types = [name for keyword, name in _IMPLIED_TYPES.items() if keyword in schema]
    return types + ["null"] * (schema.get("nullable") is True)


def literals(schema: Schema) -> list[Any] | None:
    """The values that the schema lists, if it does."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None
