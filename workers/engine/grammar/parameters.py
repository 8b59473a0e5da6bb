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
from logprobe_workers.engine.grammar.lark import Rules, literal, spelled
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
        key = f"{spelled(tags.before_key)} /{_KEY}/ {spelled(tags.after_key)}"
        rules.add("parameter", f"{key} {value}")

    def rule(self, root: Schema) -> str:
        """The rule for all arguments of a tool with this prepared schema, in the schema's order."""
        for keyword in root.keys() & (_COMBINING | _OF_OBJECTS):
            raise _unfit(keyword)
        listed, required = root.get("properties", {}), root.get("required", [])
        if any(listed.get(key, False) is False for key in required):
            raise _unfit("required")
        if not listed:
            if isinstance(others := root.get("additionalProperties", True), dict) and others:
                raise _unfit("additionalProperties")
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
        plain = [own for own in forms if not own.keys() & _COMBINING]
        is_open = any(not direct_types(own) and not own.keys() & _NARROWING for own in plain)
        types = {name for own in forms for name in direct_types(own)}
        entangling = _entangling_keyword(forms)
        if types and "string" not in types and not is_open:
            values = [self._json(schema, root)]
        elif entangling is None:
            values = self._text_or_others(plain, types, root)
        else:
            raise _unfit(entangling)
        whole = {name for own in plain if literals(own) is None for name in direct_types(own)}
        for name in sorted(whole & _AS_PYTHON_PRINTS.keys()) if entangling is None else ():
            values += [spelled((word, *tags.after_value)) for word in _AS_PYTHON_PRINTS[name]]
        start = f"{spelled(tags.before_key)} {literal(key)} {spelled(tags.after_key)}"
        return self._rules.add(self._name("parameter"), f"{start} ({' | '.join(values)})")

    def _text_or_others(self, choices: list[Schema], types: set[str], root: Schema) -> list[str]:
        """The rules for a value that may be a string."""
        texts, others = ['"null"'] * ("null" in types), []
        for choice in choices:
            own = direct_types(choice) or ["string"]
            texts += self._strings(choice) if "string" in own else []
            if rest := [name for name in own if name not in ("string", "null")]:
                others.append(choice | {"type": rest})
        # The parser would read the string `7` as a number, which must then fit too.
        if types & _SCALARS and any(map(_may_look_like_a_scalar, choices)):
            for keyword in {key for own in others for key in own} & _OF_SCALARS:
                raise _unfit(keyword)
        if not texts:  # its references lead nowhere
            raise _unfit("$ref")
        text = f"({' | '.join(texts)})"
        if types & {"object", "array"}:
            text += rf" & ~/{_SPACE}[\[{{](?s:.*)/"
        return [self._text(text), *([self._json({"anyOf": others}, root)] if others else [])]

    def _strings(self, schema: Schema) -> list[str]:
        """Terminals for a schema's strings. A parser may strip the white space around them."""
        patterns = [schema["pattern"]] if "pattern" in schema else []
        if "format" in schema:
            if (known := PATTERNS.get(str(schema["format"]))) is None:
                raise _unfit("format")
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
        words = [own for own in listed if isinstance(own, str)]
        if not words or any(own != own.strip() for own in words):
            raise _unfit("const" if "const" in schema else "enum")
        return [f"{text} & ({' | '.join(map(literal, words))})"]

    def _text(self, terminal: str) -> str:
        """The rule for a bare value and what ends it, before which white space may be missing."""
        name, (first, *rest) = self._name("value"), self._tags.after_value
        value = self._rules.add(name.upper(), terminal)
        if isinstance(first, str) and (space := first[: -len(first.lstrip())]):
            value, first = f"{value} {literal(space)}?", first.lstrip()
        return self._rules.until(name, value, (first, *rest))

    def _json(self, schema: Schema, root: Schema) -> str:
        text = _standing_alone(schema, root)
        if (copied := self._copied + len(text)) > _MOST_COPIED:
            raise ValueError("too many parameters refer to large schemas.")
        self._copied = copied
        return f"{self._rules.json(json.loads(text))} {spelled(self._tags.after_value)}"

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


def _entangling_keyword(forms: list[Schema]) -> str | None:
    """The keyword by which two of the forms apply to one value; None if they are a plain choice."""
    for form in forms:
        for keyword in form.keys() & _COMBINING:
            is_choice = keyword in ("$ref", "anyOf") or len(form[keyword]) == 1
            if not is_choice or len(form.keys() & _NARROWING) > 1:
                return keyword
    return None


def _standing_alone(schema: Schema, root: Schema) -> str:
    """A part of `root` as JSON, with a copy of all that it refers to."""
    top: Any = json.loads(json.dumps(schema))
    table: dict[str, Any] = {}
    names: dict[str, str] = {}  # of the copies, by the reference to the original
    pending = [top]
    while pending:
        copy = pending.pop()
        for own in [own for own in subschemas(copy, follows_references=False) if "$ref" in own]:
            if (target := resolve_ref(own, root)) is None:
                raise _unfit("$ref")
            if (name := names.setdefault(own["$ref"], str(len(names)))) not in table:
                table[name] = json.loads(json.dumps(target))
                pending.append(table[name])
            own["$ref"] = f"#/$defs/{name}"
    return json.dumps(top | {"$defs": table})


def _unfit(keyword: str) -> ValueError:
    return ValueError(
        f"no grammar can enforce this `{keyword}`, since the model's calls are not JSON."
    )
