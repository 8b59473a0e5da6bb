"""Makes a control token that a user has spelled into plain text.

Its first character is exchanged for a stand-in, which the template passes on and a second
tokenizer turns back once it has picked out the true control tokens. No offset moves.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from workers.messages.errors import RequestError
from workers.text.requests import Conversation

_LAST_PRIVATE = 0x10FFFD


class Escaper:
    def __init__(
        self, names: Iterable[str], thought_tags: Iterable[str], tool_tags: Iterable[str] = ()
    ) -> None:
        """In the assistant's turns `thought_tags` stay tokens, and in all turns `tool_tags` do."""
        names = set(names)
        self._in_replies, self._all = _finder(names), _finder(names.union(thought_tags))
        self._in_tools = _finder(names.union(thought_tags, tool_tags))
        firsts = sorted({name[0] for name in self._in_tools.get_vocab() if name})
        self.stand_ins = {first: chr(_LAST_PRIVATE - at) for at, first in enumerate(firsts)}

    def text(self, text: str, is_assistant: bool = False) -> str:
        return self._escaped(text, self._in_replies if is_assistant else self._all)

    def unchanged(self, text: str) -> str:
        return self._escaped(text, None)

    def conversation(self, conversation: Conversation, only_tools: bool = False) -> Conversation:
        """Tools, calls and results are never the user's own words, so they are always text."""

        def field(role: str, key: str, value: Any) -> Any:
            if key == "role":
                return value
            if role == "tool" or key == "tool_calls":
                return self._data(value)
            return self.unchanged(value) if only_tools else self.text(value, role == "assistant")

        messages = (
            {key: field(message["role"], key, value) for key, value in message.items()}
            for message in conversation.messages
        )
        tools = tuple(map(self._data, conversation.tools))
        return replace(conversation, messages=tuple(messages), tools=tools)

    def _data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._data(key): self._data(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._data, value))
        return self._escaped(value, self._in_tools) if isinstance(value, str) else value

    def _escaped(self, text: str, finder: Tokenizer | None) -> str:
        if taken := [own for own in self.stand_ins.values() if own in text]:
            raise RequestError(
                f"With tools or special tokens as text, U+{ord(taken[0]):X} cannot be used.",
                "special_tokens_as_text",
            )
        # Again and again, for one inside another.
        while finder is not None and any(first in text for first in self.stand_ins):
            found = finder.encode(text)
            starts = [
                span[0] for token, span in zip(found.ids, found.offsets, strict=True) if token
            ]
            if not starts:
                break
            characters = list(text)
            for start in starts:
                characters[start] = self.stand_ins[text[start]]
            text = "".join(characters)
        return text


def _finder(names: set[str]) -> Tokenizer:
    """It gives the id 0 to all that is none of the names."""
    finder = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
    finder.add_tokens([AddedToken(name, normalized=False) for name in names])
    return finder
