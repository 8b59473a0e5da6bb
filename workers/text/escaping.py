"""Makes a control token that a user has spelled into plain text.

Its first character is exchanged for a stand-in, which the template passes on, and which is turned
back once the true control tokens have been picked out. No offset moves. Stand-ins are lone
surrogates, which no request can hold, so all text can be escaped.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from workers.text.requests import Conversation

# JSON inside a message hardly ever spells the surrogates from here on: they lead to private use.
_FIRST_STAND_IN = 0xDB80


class Escaper:
    def __init__(self, names: set[str], thought_tags: set[str], tool_tags: set[str]) -> None:
        """`thought_tags` stay tokens in the assistant's turns, and `tool_tags` also in the
        system's, which may teach them. Neither can begin or end a turn there."""
        self.names = names | thought_tags | tool_tags
        firsts = sorted({name[0] for name in self.names})
        self._stand_ins = {first: chr(_FIRST_STAND_IN + at) for at, first in enumerate(firsts)}
        self.text = self._escaping(self.names)
        self.reply = self._escaping(names)
        self._instruction = self._escaping(names | thought_tags)

    def restore(self, text: str) -> str:
        for character, stand_in in () if text.isascii() else self._stand_ins.items():
            text = text.replace(stand_in, character)
        return text

    def conversation(self, conversation: Conversation, only_tools: bool = False) -> Conversation:
        """Tools, calls and results are never the user's own words, so they are always text."""
        by_role = {"assistant": self.reply, "system": self._instruction}
        by_role["developer"] = self._instruction

        def field(role: str, key: str, value: Any) -> Any:
            if key == "role" and role.isalpha():
                return role
            if role == "tool" or key == "tool_calls":
                return _within(value, self.text)
            return value if only_tools else _within(value, by_role.get(role, self.text))

        messages = (
            {key: field(message["role"], key, value) for key, value in message.items()}
            for message in conversation.messages
        )
        variables = conversation.template_arguments
        return replace(
            conversation,
            messages=tuple(messages),
            tools=tuple(_within(tool, self.text) for tool in conversation.tools),
            template_arguments=variables if only_tools else _within(variables, self._instruction),
        )

    def rendered(
        self, render: Callable[[Conversation], str], source: Conversation, only_tools: bool
    ) -> str:
        """What `render` makes of the escaped conversation."""
        text = render(self.conversation(source, only_tools))
        # A template that prints a list or an object with Python's `repr` spells a stand-in out.
        for stand_in in self._stand_ins.values():
            if (spelled := ascii(stand_in)[1:-1]) in text and spelled not in repr(source):
                text = text.replace(spelled, stand_in)
        return text

    def _escaping(self, names: set[str]) -> Callable[[str], str]:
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


def _within(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {escape(key): _within(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [_within(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value
