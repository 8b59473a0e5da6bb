"""Makes a control token that a user has spelled into plain text.

Its first character is exchanged for a stand-in, which the template passes on, and which is turned
back once the true control tokens have been picked out. No offset moves. Stand-ins are lone
surrogates, which no request can hold, so all text can be escaped.
"""

import re
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

# JSON inside a message hardly ever spells the surrogates from here on: they lead to private use.
_FIRST_STAND_IN = 0xDB80

Escape = Callable[[str], str]


class Escaper:
    def __init__(self, names: set[str], tags: set[str]) -> None:
        """`text` escapes both the `names` and the `tags` around reasoning and tool calls. `reply`
        leaves the tags as tokens: they belong in replies, and cannot begin or end a turn."""
        self.names = names | tags
        self.finder = re.compile(_trie_regex(self.names))
        seconds = {name[1] for name in self.names if name[1:] and not name[1].isalnum()}  # for keys
        escaped = sorted({name[0] for name in self.names} | seconds)
        self.stand_ins = {sign: chr(_FIRST_STAND_IN + at) for at, sign in enumerate(escaped)}
        self.text, self.reply = self._escaping(self.names), self._escaping(names)
        self._lone_signs = {
            sign: re.compile(f"(?!{self.finder.pattern}){re.escape(sign)}")
            for sign in {name[0] for name in self.names if not name[0].isalnum()}
        }

    def restore(self, text: str) -> str:
        for character, stand_in in () if text.isascii() else self.stand_ins.items():
            text = text.replace(stand_in, character)
        return text

    def nested(self, value: Any, escape: Escape) -> Any:
        if isinstance(value, dict):
            return {
                self._key(escape(key)): self.nested(item, escape) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.nested(item, escape) for item in value]
        return escape(value) if isinstance(value, str) else value

    def _key(self, key: str) -> str:
        """Escapes a key such as `|im_end|`, of which Qwen3-Coder's template would make a tag."""
        is_inside = key[:1] in self.stand_ins and self.finder.match(f"<{key}>")
        return self.stand_ins[key[0]] + key[1:] if is_inside else key

    def every_sign(self, text: str) -> str:
        for sign, pattern in self._lone_signs.items():
            if sign in text:
                text = pattern.sub(self.stand_ins[sign], text)
        return text

    def _escaping(self, names: set[str]) -> Escape:
        """Makes a function that escapes the names, and a last partial one that may be completed."""
        steps = []
        for first, group in groupby(sorted(names), key=lambda name: name[0]):
            rest = _trie_regex([name[1:] for name in group], or_end=not first.isalnum())
            steps.append((re.compile(f"{re.escape(first)}(?={rest})"), self.stand_ins[first]))

        def escape(text: str) -> str:
            body = text.rstrip()  # a template may strip it too
            spaces = text[len(body) :]
            for pattern, stand_in in steps:
                body = pattern.sub(stand_in, body)
            return body + spaces

        return escape


def mask_stand_ins(text: str) -> str:
    """Replaces each stand-in with a question mark, for code that takes only valid Unicode."""
    return text.encode(errors="replace").decode()


def _trie_regex(names: Iterable[str], or_end: bool = False) -> str:
    """A regex for the longest of these names, or with `or_end` for a text's end within one. It is
    nested, since a vocabulary may have thousands of names that begin alike."""
    names = sorted(names)
    branches = [
        re.escape(first) + _trie_regex([name[1:] for name in group], or_end)
        for first, group in groupby(filter(None, names), key=lambda name: name[0])
    ]
    branches += [""] if names[:1] == [""] else [r"\Z"] if or_end else []
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
