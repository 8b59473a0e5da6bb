"""The likelihood of a conversation's replies."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from serve_app.client.columns import ColumnReader, Columns, Details
from serve_app.client.connection import Json
from serve_app.client.errors import InputError
from serve_app.client.results import ChatScore, Spelled, Turn, measures
from workers.messages.jobs import Ids
from workers.text.decoding import character_offsets, piece_starts

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]

    @classmethod
    def of(cls, given: object) -> "Conversation":
        conversation = cls(read_messages(given))
        if not conversation.replies:
            raise InputError("No message with the role 'assistant' follows another.")
        return conversation

    @property
    def replies(self) -> list[int]:
        """An opening greeting answers nothing, so it is only context."""
        return [at for at, own in enumerate(self.messages) if at and own["role"] == "assistant"]

    @property
    def characters(self) -> int:
        return sum(len(text_of(message)) for message in self.messages)


def read_messages(given: object) -> list[Json]:
    """OpenAI's form, from that or from ShareGPT's."""
    if not isinstance(given, list | tuple | np.ndarray):
        raise InputError("A conversation must be a list of messages.")
    messages = []
    for place, message in enumerate(given):
        fields = dict(message) if isinstance(message, Mapping) else {}
        if "role" not in fields and isinstance(speaker := fields.get("from"), str):
            fields = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields.get("value")}
        if not (isinstance(fields.get("role"), str) and fields.keys() & {"content", "tool_calls"}):
            raise InputError(f"Message {place} is not an object with a role and a content.")
        messages.append(fields)
    return messages


def text_of(message: Json) -> str:
    content: Any = message.get("content")
    if isinstance(content, list):
        return "\n".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


class Replies:
    def __init__(self, reader: ColumnReader, details: Details) -> None:
        reader.require_columns("Scoring a conversation")
        self._reader, self._details = reader, details

    async def score(self, conversations: list[Conversation]) -> list[ChatScore]:
        # A template may write a turn otherwise once others follow, so each is scored as the last.
        # The longest goes first, since it is the one that may not fit.
        sequences = (
            {"messages": own.messages[: place + 1]}
            for own in conversations
            for place in reversed(own.replies)
        )
        scored = iter(await self._reader.read(sequences, self._details))
        return [
            self._result(own, [*islice(scored, len(own.replies))][::-1]) for own in conversations
        ]

    def _result(self, conversation: Conversation, scored: list[Columns]) -> ChatScore:
        turns = [
            self._turn(place, text_of(conversation.messages[place]), columns)
            for place, columns in zip(conversation.replies, scored, strict=True)
        ]
        logprobs = np.concatenate([turn.logprobs for turn in turns])
        size = sum(len(turn.text.encode()) for turn in turns)
        return ChatScore(**measures(logprobs, size), turns=turns)

    def _turn(self, place: int, text: str, columns: Columns) -> Turn:
        data, spelled = text.encode(), None
        if self._details.tokens:
            pieces = self._reader.pieces_in(columns)
            offsets = _offsets_in(data, [pieces[token].bytes for token in columns["ids"].tolist()])
            spelled = Spelled(character_offsets(data, offsets), pieces)
        values: Json = measures(columns["logprobs"], len(data)) | columns
        return Turn(**values, text=text, message=place, _spelled=spelled)


def _offsets_in(content: bytes, pieces: list[bytes]) -> Ids:
    """What the template writes around the content has no width. It may also have trimmed it."""
    found = b"".join(pieces[:-1]).rfind(content.strip())
    trimmed = len(content) - len(content.lstrip())
    return np.clip(piece_starts(pieces) - (0 if found < 0 else found - trimmed), 0, len(content))
