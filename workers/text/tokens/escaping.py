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
        """`tags`, around thoughts and calls, stay tokens in the assistant's turns, and in the
        system's, which may teach them. They cannot begin or end a turn there."""
        self.names = names | tags
        self.finder = re.compile(any_of(self.names))
        seconds = {name[1] for name in self.names if name[1:] and not name[1].isalnum()}  # for keys
        escaped = sorted({name[0] for name in self.names} | seconds)
        self.stand_ins = {own: chr(_FIRST_STAND_IN + at) for at, own in enumerate(escaped)}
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
            return {self._key(escape(key)): self.nested(own, escape) for key, own in value.items()}
        if isinstance(value, list):
            return [self.nested(item, escape) for item in value]
        return escape(value) if isinstance(value, str) else value

    def _key(self, key: str) -> str:
        """Qwen3-Coder's template makes a tag of a schema's key, so `|im_end|` would be a token."""
        is_inside = key[:1] in self.stand_ins and self.finder.match(f"<{key}>")
        return self.stand_ins[key[0]] + key[1:] if is_inside else key

    def every_sign(self, text: str) -> str:
        for sign, pattern in self._lone_signs.items():
            if sign in text:
                text = pattern.sub(self.stand_ins[sign], text)
        return text

    def _escaping(self, names: set[str]) -> Escape:
        """A name that a text only begins is escaped too, since the next text may complete it."""
        steps = []
        for first, own in groupby(sorted(names), key=lambda name: name[0]):
            rest = any_of([name[1:] for name in own], or_end=not first.isalnum())
            steps.append((re.compile(f"{re.escape(first)}(?={rest})"), self.stand_ins[first]))

        def escape(text: str) -> str:
            body = text.rstrip()  # as a template may
            spaces = text[len(body) :]
            for pattern, stand_in in steps:
                body = pattern.sub(stand_in, body)
            return body + spaces

        return escape


def mask_stand_ins(text: str) -> str:
    """With a question mark for each stand-in, for what takes only valid Unicode."""
    return text.encode(errors="replace").decode()


def any_of(names: Iterable[str], or_end: bool = False) -> str:
    """A regex for the longest of these names, or with `or_end` for a text's end within one. It is
    a trie, since a vocabulary may have thousands of names that begin alike."""
    names = sorted(names)
    branches = [
        re.escape(first) + any_of([name[1:] for name in own], or_end)
        for first, own in groupby(filter(None, names), key=lambda name: name[0])
    ]
    branches += [""] if names[:1] == [""] else [r"\Z"] if or_end else []
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
