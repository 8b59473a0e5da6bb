"""Tokenises a comparison's rows, and cuts them into the windows that `logprobe score` would."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from logprobe.aliases import Ids
from logprobe.comparing.inputs import Row
from logprobe.errors import InputError, LogprobeError
from logprobe.scoring.conversations import Conversation, current_time
from logprobe.scoring.start_token import id_or_text
from logprobe.scoring.texts import Passage, first_token_in_text, windows
from logprobe_workers.messages.errors import RequestError

if TYPE_CHECKING:
    from logprobe.comparing.models import ComparedTokenizer

_SEQUENCE_PATH = re.compile(r"(?<=`)sequences\[0\]\.")


@dataclass(frozen=True)
class Window:
    """A sequence for the model, whose `ids` are scored from `start` on."""

    ids: Ids
    start: int
    line: int
    message: int | None  # in a conversation
    position: int  # of its first scored token, among those of its text or turn

    @property
    def token_count(self) -> int:
        return len(self.ids) - self.start


Batch = tuple[Window, ...]  # the windows of one job


class WindowCutter:
    def __init__(
        self, base: "ComparedTokenizer", window: int, stride: int, start: str | int
    ) -> None:
        self._base, self._window, self._stride = base, window, stride
        self._time = current_time()
        self.start_id = _start_id(base, start)
        self.has_texts = self.has_conversations = self.ignores_tools = False

    def cut(self, rows: Iterable[Row]) -> Iterator[Window]:
        for line, where, item in rows:
            try:
                if isinstance(item, Passage):
                    self.has_texts = True
                    yield from self._of_text(item, line)
                else:
                    self.has_conversations = True
                    yield from self._of_conversation(item, line)
            except (InputError, RequestError) as error:
                raise InputError(f"{where}: {_SEQUENCE_PATH.sub('', str(error))}") from None

    def _of_text(self, passage: Passage, line: int) -> Iterator[Window]:
        prefix = np.array([] if self.start_id is None else [self.start_id], np.int64)
        prompt = self._base.encode_text(passage.context + passage.text, bool(passage.context))
        ids, first_scored = prompt.ids, 1 - len(prefix)
        if passage.context and prompt.byte_offsets is not None:
            offsets = prompt.byte_offsets - len(passage.context.encode())
            first_scored = max(first_scored, first_token_in_text(offsets))
        if first_scored >= len(ids):
            raise InputError("The text has no token to score.")
        size = self._window - len(prefix)
        for first, start, end in windows(len(ids), size, self._stride, first_scored):
            sequence = np.concatenate([prefix, ids[first:end]])
            yield Window(sequence, len(prefix) + start - first, line, None, start - first_scored)

    def _of_conversation(self, chat: Conversation, line: int) -> Iterator[Window]:
        """Yields a window for each of the assistant's turns, rendered as the last."""
        self.ignores_tools |= bool(chat.tools) and not self._base.shows_tools
        variables = {"template_time": self._time} | chat.variables
        fields = {"tools": chat.tools, "chat_template_kwargs": variables}
        for index in chat.replies:
            ids, start = self._base.encode_turn(chat.messages[: index + 1], self._window, **fields)
            if start < len(ids):
                yield Window(ids, start, line, index, 0)


def _start_id(base: "ComparedTokenizer", given: str | int) -> int | None:
    if given == "none":
        return None
    if given == "auto" and base.start_id is None:
        raise LogprobeError("The base has no BOS or EOS to start from; give `start_token`.")
    named = id_or_text(given, base.start_id or 0)
    ids = base.encode_token(named).tolist() if isinstance(named, str) else [int(named)]
    if len(ids) != 1:
        raise LogprobeError(f"`start_token` must be one token, but {named!r} is {len(ids)}.")
    if not 0 <= ids[0] < len(base.vocabulary):
        raise LogprobeError(f"`start_token`: the model has no token {named!r}.")
    return int(ids[0])
