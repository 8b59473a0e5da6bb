"""Scores the assistant's turns of a conversation."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np
from more_itertools import map_reduce

from logprobe.aliases import Ids, Json
from logprobe.errors import InputError
from logprobe.results.provenance import Provenance
from logprobe.results.scores import ChatScore, Turn, measures
from logprobe.results.tokens import Decoded
from logprobe.scoring.batches import gather_ordered
from logprobe.scoring.columns import ColumnReader, Columns, Details
from logprobe.scoring.messages import has_padding, read_messages, read_tools, read_variables
from logprobe.scoring.min_k import min_k_scores
from logprobe.scoring.prompts import characters_in, text_of
from logprobe.scoring.provenance import provenance_of
from logprobe_workers.text.tokens.decoding import character_offsets, piece_starts

TOOLS_IGNORED = "The model's chat template has no place for tools, so they change no score."


def current_time() -> str:
    """Returns a `template_time`. A run sends the same one throughout, so its date stays fixed."""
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
        """The indexes of the assistant's turns. One that opens the conversation is only context."""
        return [i for i, turn in enumerate(self.messages) if i and turn["role"] == "assistant"]

    @property
    def characters(self) -> int:
        return characters_in(self.messages) + len(self.template_key)

    @cached_property
    def template_key(self) -> str:
        """A key that is equal for conversations that can share a request. Key order counts."""
        return repr((self.tools, self.variables))


class ChatScorer:
    def __init__(self, reader: ColumnReader, details: Details, time: str) -> None:
        self._reader, self._details, self._time = reader, details, time

    @property
    def provenance(self) -> Provenance:
        return provenance_of(self._reader.connection)

    async def score(self, conversations: list[Conversation]) -> list[ChatScore]:
        groups = map_reduce(conversations, lambda conversation: conversation.template_key)
        scored = await gather_ordered(map(self._score_group, groups.values()), len(groups))
        results = dict(zip(groups, map(iter, scored), strict=True))
        return [next(results[conversation.template_key]) for conversation in conversations]

    async def _score_group(self, chats: list[Conversation]) -> list[ChatScore]:
        first = chats[0]
        variables = {"template_time": self._time} | first.variables
        fields = {"tools": first.tools, "chat_template_kwargs": variables}
        # A template may render a turn differently once others follow, so each is scored as last.
        # The longest goes first, since it is the one that may not fit.
        sequences = (
            {"messages": chat.messages[: index + 1]}
            for chat in chats
            for index in reversed(chat.replies)
        )
        scored = iter(await self._reader.read(sequences, self._details, **fields))
        return [self._result(chat, [*islice(scored, len(chat.replies))][::-1]) for chat in chats]

    def _result(self, conversation: Conversation, scored: list[Columns]) -> ChatScore:
        turns = [
            self._turn(index, text_of(conversation.messages[index]), columns)
            for index, columns in zip(conversation.replies, scored, strict=True)
        ]
        logprobs = np.concatenate([turn.logprobs for turn in turns])
        size = sum(len(turn.text.encode()) for turn in turns)
        values = measures(logprobs, size) | min_k_scores(scored, self._details.min_k)
        return ChatScore(**values, turns=turns, provenance=self.provenance)

    def _turn(self, index: int, text: str, columns: Columns) -> Turn:
        data, decoded = text.encode(), None
        if self._details.tokens:
            pieces = self._reader.pieces_in(columns)
            offsets = _offsets_in(data, [pieces[token].bytes for token in columns["ids"].tolist()])
            decoded = Decoded(character_offsets(data, offsets), pieces)
        values: Json = measures(columns["logprobs"], len(data)) | self._details.asked_for(columns)
        return Turn(
            **values, text=text, message=index, provenance=self.provenance, _decoded=decoded
        )


def _offsets_in(content: bytes, pieces: list[bytes]) -> Ids:
    """Returns the tokens' byte offsets in `content`, which the template may have trimmed. Tokens
    that it adds around the content get the offset of the nearer end."""
    found = b"".join(pieces[:-1]).rfind(content.strip())
    trimmed = len(content) - len(content.lstrip())
    return np.clip(piece_starts(pieces) - (0 if found < 0 else found - trimmed), 0, len(content))
