"""The grammar of arguments that stand one by one between tags, as in Qwen3.5's and GLM's calls.

A string stands there bare, and any other value as JSON. The parser tells them apart by the types
in the schema, so a grammar allows a text only where the parser will read a value that fits.
"""

import json
import re
from itertools import count
from typing import Any

from llguidance import regex_to_lark

from logprobe_workers.engine.grammar.formats import PATTERNS
from logprobe_workers.engine.grammar.lark import Rules, literal, to_lark
from logprobe_workers.json_schema.traversal import (
    Schema,
    branches,
    direct_types,
    literals,
    resolve_ref,
    subschemas,
)
from logprobe_workers.messages.replies import ParameterTags

_COMBINING = frozenset({"$ref", "anyOf", "allOf", "oneOf"})
_OF_OBJECTS = frozenset({"patternProperties", "minProperties", "maxProperties", "const", "enum"})
_OF_NUMBERS = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
)
_OF_STRINGS = frozenset({"minLength", "maxLength", "pattern", "format"})
_OF_SCALARS = _OF_NUMBERS | {"const", "enum", "format"}
_NARROWING = _COMBINING | _OF_NUMBERS | _OF_STRINGS | {"type", "const", "enum", "required"}
_SPACE, _NOT_SPACE = r"[\s\x1c-\x1f]*", r"[^\s\x1c-\x1f]"  # as Python's `strip` sees them
_SCALARS = frozenset({"integer", "number", "boolean"})
_LIKE_A_SCALAR = re.compile(r"[-+.\d]|(true|false)$", re.IGNORECASE)
_AS_PYTHON_PRINTS = {"boolean": ("True", "False"), "null": ("None",)}  # and so do the templates
_KEY = r'[^<>"\s]+'
_MOST_COPIED = 4 << 20  # characters of schemas, of which each parameter needs its own


class TaggedParameters:
    def __init__(self, rules: Rules, tags: ParameterTags) -> None:
        self._rules, self._tags, self._numbers, self._copied = rules, tags, count(), 0
        ends = " | ".join(map(literal, tags.closing_tags))
        rules.add("VALUE", f"TEXT & ~(TEXT ({ends}) TEXT)")
        value = self._text("VALUE")
        key = f"{to_lark(tags.before_key)} /{_KEY}/ {to_lark(tags.after_key)}"
        rules.add("parameter", f"{key} {value}")

    def rule(self, root: Schema) -> str:
        """The rule for all arguments of a tool with this prepared schema, in the schema's order."""
        for keyword in root.keys() & (_COMBINING | _OF_OBJECTS):
            raise _unenforceable(keyword)
        listed, required = root.get("properties", {}), root.get("required", [])
        if any(listed.get(key, False) is False for key in required):
            raise _unenforceable("required")
        if not listed:
            if isinstance(others := root.get("additionalProperties", True), dict) and others:
                raise _unenforceable("additionalProperties")
            return "" if others is False else "parameter*"
        return " ".join(
            self._parameter(key, {} if schema is True else schema, root)
            + "?" * (key not in required)
            for key, schema in listed.items()
            if schema is not False
        )

    def _parameter(self, key: str, schema: Schema, root: Schema) -> str:
        if not re.fullmatch(_KEY, key):
            raise ValueError(f"the key {key[:64]!r} cannot stand in a tag.")
        tags, forms = self._tags, list(branches(schema, root))
        plain = [form for form in forms if not form.keys() & _COMBINING]
        is_open = any(not direct_types(form) and not form.keys() & _NARROWING for form in plain)
        types = {name for form in forms for name in direct_types(form)}
        intersecting = _intersecting_keyword(forms)
        if types and "string" not in types and not is_open:
            values = [self._json(schema, root)]
        elif intersecting is None:
            values = self._text_or_others(plain, types, root)
        else:
            raise _unenforceable(intersecting)
        whole = {name for form in plain if literals(form) is None for name in direct_types(form)}
        for name in sorted(whole & _AS_PYTHON_PRINTS.keys()) if intersecting is None else ():
            values += [to_lark((word, *tags.after_value)) for word in _AS_PYTHON_PRINTS[name]]
        start = f"{to_lark(tags.before_key)} {literal(key)} {to_lark(tags.after_key)}"
        return self._rules.add(self._name("parameter"), f"{start} ({' | '.join(values)})")

    def _text_or_others(self, choices: list[Schema], types: set[str], root: Schema) -> list[str]:
        """The rules for a value that may be a string."""
        texts, others = ['"null"'] * ("null" in types), []
        for choice in choices:
            kinds = direct_types(choice) or ["string"]
            texts += self._strings(choice) if "string" in kinds else []
            if rest := [name for name in kinds if name not in ("string", "null")]:
                others.append(choice | {"type": rest})
        # The parser would read the string `7` as a number, which must then fit too.
        if types & _SCALARS and any(map(_may_look_like_a_scalar, choices)):
            for keyword in {key for other in others for key in other} & _OF_SCALARS:
                raise _unenforceable(keyword)
        if not texts:  # its references lead nowhere
            raise _unenforceable("$ref")
        text = f"({' | '.join(texts)})"
        if types & {"object", "array"}:
            text += rf" & ~/{_SPACE}[\[{{](?s:.*)/"
        return [self._text(text), *([self._json({"anyOf": others}, root)] if others else [])]

    def _strings(self, schema: Schema) -> list[str]:
        """Terminals for a schema's strings, which hold even if a parser strips white space."""
        patterns = [schema["pattern"]] if "pattern" in schema else []
        if "format" in schema:
            if (known := PATTERNS.get(str(schema["format"]))) is None:
                raise _unenforceable("format")
            patterns.append(known)
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if type(least) is not int or not (type(most) is int or "maxLength" not in schema):
            raise ValueError("`minLength` and `maxLength` must be integers.")
        text = f"VALUE & /(?s:.){{{least},{most}}}/" if least or most != "" else "VALUE"
        text += "".join(f" & {_containing(pattern)}" for pattern in patterns)
        if least or patterns:
            text += f" & /({_NOT_SPACE}((?s:.*){_NOT_SPACE})?)?/"
        if (listed := literals(schema)) is None:
            return [text]
        words = [word for word in listed if isinstance(word, str)]
        if not words or any(word != word.strip() for word in words):
            raise _unenforceable("const" if "const" in schema else "enum")
        return [f"{text} & ({' | '.join(map(literal, words))})"]

    def _text(self, terminal: str) -> str:
        """The rule for a bare value and what ends it, before which white space may be missing."""
        name, (first, *rest) = self._name("value"), self._tags.after_value
        value = self._rules.add(name.upper(), terminal)
        if isinstance(first, str) and (space := first[: -len(first.lstrip())]):
            value, first = f"{value} {literal(space)}?", first.lstrip()
        return self._rules.until(name, value, (first, *rest))

    def _json(self, schema: Schema, root: Schema) -> str:
        text = _self_contained(schema, root)
        if (copied := self._copied + len(text)) > _MOST_COPIED:
            raise ValueError("too many parameters refer to large schemas.")
        self._copied = copied
        return f"{self._rules.json(json.loads(text))} {to_lark(self._tags.after_value)}"

    def _name(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"


def _may_look_like_a_scalar(schema: Schema) -> bool:
    if (listed := literals(schema)) is None:
        return "string" in (direct_types(schema) or ["string"])
    return any(isinstance(word, str) and _LIKE_A_SCALAR.match(word) for word in listed)


def _containing(pattern: Any) -> str:
    """A terminal for the texts in which a search finds the pattern."""
    if not isinstance(pattern, str):
        raise ValueError("`pattern` must be a text.")
    before = "" if pattern.startswith(("^", r"\A")) else "(?s:.*)"
    after = "" if pattern.endswith(("$", r"\z")) else "(?s:.*)"
    return f"/{before}({regex_to_lark(pattern, 'dw')}){after}/"


def _intersecting_keyword(forms: list[Schema]) -> str | None:
    """The keyword by which two of the forms apply to one value; None if they are a plain choice."""
    for form in forms:
        for keyword in form.keys() & _COMBINING:
            is_choice = keyword in ("$ref", "anyOf") or len(form[keyword]) == 1
            if not is_choice or len(form.keys() & _NARROWING) > 1:
                return keyword
    return None


def _self_contained(schema: Schema, root: Schema) -> str:
    """A part of `root` as JSON, with a copy of all that it refers to."""
    top: Any = json.loads(json.dumps(schema))
    table: dict[str, Any] = {}
    names: dict[str, str] = {}  # of the copies, by the reference to the original
    pending = [top]
    while pending:
        copy = pending.pop()
        for part in [part for part in subschemas(copy, follows_references=False) if "$ref" in part]:
            if (target := resolve_ref(part, root)) is None:
                raise _unenforceable("$ref")
            if (name := names.setdefault(part["$ref"], str(len(names)))) not in table:
                table[name] = json.loads(json.dumps(target))
                pending.append(table[name])
            part["$ref"] = f"#/$defs/{name}"
    return json.dumps(top | {"$defs": table})


def _unenforceable(keyword: str) -> ValueError:
    return ValueError(
        f"no grammar can enforce this `{keyword}`, since the model's calls are not JSON."
    )
