"""Makes a control token that a user has spelled into plain text.

Its first character is exchanged for a stand-in, which the template passes on and a second
tokenizer turns back once it has picked out the true control tokens. No offset moves.
"""

from collections.abc import Iterable
from dataclasses import replace

from tokenizers import AddedToken, Tokenizer, models

from workers.messages.errors import RequestError
from workers.text.requests import Conversation

_LAST_PRIVATE = 0x10FFFD


class Escaper:
    def __init__(self, names: Iterable[str], thought_tags: Iterable[str]) -> None:
        """In the assistant's turns `thought_tags` stay tokens."""
        names = set(names)
        self._in_replies, self._all = _finder(names), _finder(names.union(thought_tags))
        firsts = sorted({name[0] for name in self._all.get_vocab() if name})
        self.stand_ins = {first: chr(_LAST_PRIVATE - at) for at, first in enumerate(firsts)}

    def text(self, text: str, is_assistant: bool = False) -> str:
        if taken := [own for own in self.stand_ins.values() if own in text]:
            raise RequestError(
                f"With special tokens as text, U+{ord(taken[0]):X} cannot be used.",
                "special_tokens_as_text",
            )
        finder = self._in_replies if is_assistant else self._all
        while any(first in text for first in self.stand_ins):  # again, for one inside another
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

    def conversation(self, conversation: Conversation) -> Conversation:
        messages = (
            {
                key: value if key == "role" else self.text(value, message["role"] == "assistant")
                for key, value in message.items()
            }
            for message in conversation.messages
        )
        return replace(conversation, messages=tuple(messages))


def _finder(names: set[str]) -> Tokenizer:
    """It gives the id 0 to all that is none of the names."""
    finder = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
    finder.add_tokens([AddedToken(name, normalized=False) for name in names])
    return finder
