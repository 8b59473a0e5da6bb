"""The likelihood of a conversation's replies."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
from more_itertools import map_reduce

from logprobe.aliases import Ids, Json
from logprobe.errors import InputError
from logprobe.results.scores import ChatScore, Turn, measures
from logprobe.results.tokens import Spelled
from logprobe.scoring.batches import all_of
from logprobe.scoring.columns import ColumnReader, Columns, Details
from logprobe.scoring.messages import has_padding, read_messages, read_tools, read_variables
from logprobe_workers.text.tokens.decoding import character_offsets, piece_starts

TOOLS_DROPPED = "The model's chat template has no place for tools, so they change no score."


def present_time() -> str:
    """For `template_time`. All requests of a run bear one, so it cannot change its date midway."""
    return datetime.now().isoformat(timespec="seconds")


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    tools: list[Json]
    variables: Json  # of the chat template

    @classmethod
    def of(cls, given: object, tools: object = None, variables: object = None) -> Self:
        messages, is_padded = read_messages(given), has_padding(given)
        conversation = cls(messages, read_tools(tools, is_padded), read_variables(variables))
        if not conversation.replies:
            raise InputError("No message with the role 'assistant' follows another.")
        return conversation

    @property
    def replies(self) -> list[int]:
        """An opening greeting answers nothing, so it is only context."""
        return [at for at, own in enumerate(self.messages) if at and own["role"] == "assistant"]

    @property
    def characters(self) -> int:
        return sum(len(text_of(message)) for message in self.messages) + len(self.setting)

    @cached_property
    def setting(self) -> str:
        """Equal for conversations that one request can hold. The order of keys counts."""
        return repr((self.tools, self.variables))


def text_of(message: Json) -> str:
    content: Any = message.get("content")
    if isinstance(content, list):
        return "\n".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


class Replies:
    def __init__(self, reader: ColumnReader, details: Details, time: str) -> None:
        self._reader, self._details, self._time = reader, details, time

    async def score(self, conversations: list[Conversation]) -> list[ChatScore]:
        groups = map_reduce(conversations, lambda conversation: conversation.setting)
        scored = await all_of(map(self._score_alike, groups.values()), len(groups))
        results = dict(zip(groups, map(iter, scored), strict=True))
        return [next(results[conversation.setting]) for conversation in conversations]

    async def _score_alike(self, conversations: list[Conversation]) -> list[ChatScore]:
        first = conversations[0]
        variables = {"template_time": self._time} | first.variables
        fields = {"tools": first.tools, "chat_template_kwargs": variables}
        # A template may write a turn otherwise once others follow, so each is scored as the last.
        # The longest goes first, since it is the one that may not fit.
        sequences = (
            {"messages": own.messages[: place + 1]}
            for own in conversations
            for place in reversed(own.replies)
        )
        scored = iter(await self._reader.read(sequences, self._details, **fields))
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
