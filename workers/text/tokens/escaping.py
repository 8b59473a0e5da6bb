"""Makes a control token that a user has spelled into plain text.

Its first character is exchanged for a stand-in, which the template passes on, and which is turned
back once the true control tokens have been picked out. No offset moves. Stand-ins are lone
surrogates, which no request can hold, so all text can be escaped.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.requests import Conversation

# JSON inside a message hardly ever spells the surrogates from here on: they lead to private use.
_FIRST_STAND_IN = 0xDB80
_OWN = ("assistant", "system", "developer")  # the roles in whose turns tags stay tokens

Escape = Callable[[str], str]


class Escaper:
    def __init__(self, names: set[str], tags: set[str]) -> None:
        """`tags`, around thoughts and calls, stay tokens in the assistant's turns, and in the
        system's, which may teach them. They cannot begin or end a turn there."""
        self.names = names | tags
        self.finder = re.compile(any_of(self.names))
        seconds = {name[1] for name in self.names if name[1:] and not name[1].isalnum()}  # for keys
        escaped = sorted({name[0] for name in self.names} | seconds)
        self._stand_ins = {own: chr(_FIRST_STAND_IN + at) for at, own in enumerate(escaped)}
        self.text, self.reply = self._escaping(self.names), self._escaping(names)
        self._lone_signs = {
            sign: re.compile(f"(?!{self.finder.pattern}){re.escape(sign)}")
            for sign in {name[0] for name in self.names if not name[0].isalnum()}
        }

    def restore(self, text: str) -> str:
        for character, stand_in in () if text.isascii() else self._stand_ins.items():
            text = text.replace(stand_in, character)
        return text

    def rendered(
        self, render: Callable[[Conversation], str], source: Conversation, only_tools: bool
    ) -> str:
        """What `render` makes of the escaped conversation. Tools, calls and results are never the
        user's own words, so they are always text."""

        def text_of(conversation: Conversation) -> str:
            text = render(conversation)
            # A template that prints a list or an object with Python's `repr` spells a stand-in out.
            for stand_in in self._stand_ins.values():
                if (spelled := ascii(stand_in)[1:-1]) in text and spelled not in repr(source):
                    text = text.replace(spelled, stand_in)
            return text

        text = text_of(escaped := self._conversation(source, self.text, self.reply, only_tools))
        # A template that deletes words, such as `/think`, joins what stood around them. So it is
        # tried with every sign escaped that could begin a name, which must give no fewer tokens.
        wary = self._conversation(escaped, self._every_sign, self._every_sign, only_tools)
        if wary != escaped:
            with suppress(RequestError):
                other = text_of(wary)
                has_fewer = len(self.finder.findall(other)) < len(self.finder.findall(text))
                if has_fewer and self.restore(other) == self.restore(text):
                    return other
        return text

    def _conversation(
        self, source: Conversation, text: Escape, reply: Escape, only_tools: bool
    ) -> Conversation:
        def field(role: str, key: str, value: Any) -> Any:
            if key == "role" and role.isalpha():
                return role
            if role == "tool" or key == "tool_calls":
                return self._within(value, text)
            return value if only_tools else self._within(value, reply if role in _OWN else text)

        messages = (
            {key: field(message["role"], key, value) for key, value in message.items()}
            for message in source.messages
        )
        variables = source.template_arguments
        return replace(
            source,
            messages=tuple(messages),
            tools=tuple(self._within(tool, text) for tool in source.tools),
            template_arguments=variables if only_tools else self._within(variables, reply),
        )

    def _within(self, value: Any, escape: Escape) -> Any:
        if isinstance(value, dict):
            return {self._key(escape(key)): self._within(own, escape) for key, own in value.items()}
        if isinstance(value, list):
            return [self._within(item, escape) for item in value]
        return escape(value) if isinstance(value, str) else value

    def _key(self, key: str) -> str:
        """Qwen3-Coder's template makes a tag of a schema's key, so `|im_end|` would be a token."""
        is_inside = key[:1] in self._stand_ins and self.finder.match(f"<{key}>")
        return self._stand_ins[key[0]] + key[1:] if is_inside else key

    def _every_sign(self, text: str) -> str:
        for sign, pattern in self._lone_signs.items():
            if sign in text:
                text = pattern.sub(self._stand_ins[sign], text)
        return text

    def _escaping(self, names: set[str]) -> Escape:
        """A name that a text only begins is escaped too, since the next text may complete it."""
        steps = []
        for first, own in groupby(sorted(names), key=lambda name: name[0]):
            rest = any_of([name[1:] for name in own], or_end=not first.isalnum())
            steps.append((re.compile(f"{re.escape(first)}(?={rest})"), self._stand_ins[first]))

        def escape(text: str) -> str:
            body = text.rstrip()  # as a template may
            spaces = text[len(body) :]
            for pattern, stand_in in steps:
                body = pattern.sub(stand_in, body)
            return body + spaces

        return escape


def masked(text: str) -> str:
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
