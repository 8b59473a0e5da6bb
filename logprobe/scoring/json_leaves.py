"""Finds where each leaf of a JSON value stands in its text."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# Commas and colons are left out: in valid JSON they say nothing that the order does not.
_LEXEME = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|[^\s,:"\[\]{}]+')
_PLAIN_KEY = re.compile(r"[\w-]+(?: [\w-]+)*")


class Leaf(NamedTuple):
    value: Any
    start: int  # in bytes, with any quotes or brackets
    end: int


def leaves_of(data: bytes) -> dict[str, Leaf]:
    """Returns the leaves of valid JSON by their paths. A leaf that is the whole has `value`."""
    lexemes = _LEXEME.finditer(data)
    return dict(_with_paths(_parse(next(lexemes), lexemes), ""))


def _parse(first: re.Match[bytes], rest: Iterator[re.Match[bytes]]) -> Any:
    """Returns a leaf, or a dictionary by key or index. Of two equal keys the later one stays."""
    if first[0] not in (b"[", b"{"):
        return Leaf(json.loads(first[0]), *first.span())
    is_array = first[0] == b"["
    children: dict[str | int, Any] = {}
    while (lexeme := next(rest))[0] not in (b"]", b"}"):
        key = len(children) if is_array else json.loads(lexeme[0])
        children[key] = _parse(lexeme if is_array else next(rest), rest)
    return children or Leaf([] if is_array else {}, first.start(), lexeme.end())


def _with_paths(node: Any, path: str) -> Iterator[tuple[str, Leaf]]:
    if isinstance(node, Leaf):
        yield path or "value", node
        return
    for key, child in node.items():
        if isinstance(key, str) and _PLAIN_KEY.fullmatch(key):
            yield from _with_paths(child, f"{path}.{key}" if path else key)
        else:
            yield from _with_paths(child, f"{path}[{json.dumps(key, ensure_ascii=False)}]")
