"""Collects a grammar in llguidance's Lark, with the JSON schemas that it refers to."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

from logprobe_workers.engine.grammar.schema import has_open_keys, tighten
from logprobe_workers.messages.replies import GrammarLiteral

# Unbounded whitespace lets a weak model pad its JSON until the window is full.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,16}"
_ESCAPES_BUT_NUMBERED = 'nrbtf\\"'
_TOKEN = "\0"  # stands around a special token's id; a literal has it escaped
ANY_TOKEN = f"{_TOKEN}*{_TOKEN}"


class Rules:
    def __init__(self) -> None:
        self._lines = ["TEXT: /(?s:.*)/"]
        self._schemas: dict[str, str] = {}  # their names, by their grammars

    def add(self, name: str, body: str) -> str:
        """Adds a rule, and returns its name."""
        self._lines.append(f"{name}: {body}")
        return name

    def until(self, name: str, text: str, end: GrammarLiteral) -> str:
        """Adds a rule for the terminal `text`, up to and with the first `end`."""
        if not isinstance(end[0], str):
            return self.add(name, f"{text} {to_lark(end)}")
        # A lazy rule ends at the first match, but can hold only text.
        self.add(f"{name}_text[lazy]", f"{text} {literal(end[0])}")
        return self.add(name, f"{name}_text {to_lark(end[1:])}")

    def json(self, schema: Any) -> str:
        """A reference to the values of a prepared schema."""
        grammar = json_grammar(schema)
        return "@" + self._schemas.setdefault(grammar, f"schema{len(self._schemas)}")

    def grammar(self, token: Callable[[str], str]) -> str:
        """The whole grammar. `token` writes a special token, given its id or `*` for any."""
        parts = "\n".join(self._lines).split(_TOKEN)
        lark = "".join(token(part) if place % 2 else part for place, part in enumerate(parts))
        named = [json.loads(text)["grammars"][0] | {"name": n} for text, n in self._schemas.items()]
        return json.dumps({"grammars": [{"lark_grammar": lark}, *named]})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def to_lark(parts: GrammarLiteral) -> str:
    return " ".join(literal(p) if isinstance(p, str) else f"{_TOKEN}{p}{_TOKEN}" for p in parts)


def json_grammar(schema: Any) -> str:
    """llguidance's grammar of a prepared schema, which this changes."""
    options = {"whitespace_pattern": _JSON_WHITESPACE}
    # In a key, "\u0061" would pass for another than "a". Only control characters need such escapes.
    if has_open_keys(schema) and "\\u00" not in json.dumps(schema, ensure_ascii=False):
        options["json_allowed_escapes"] = _ESCAPES_BUT_NUMBERED
    tighten(schema)
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=options)  # type: ignore[arg-type]
