"""Finds the part of a long text that holds its first or last tokens, without tokenising the rest.

A cut changes only the tokens near it, so a margin of them is taken too. The exception is a run of
like characters, whose tokens can depend on its far end: there the cut moves to the run's end.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.tokens.decoding import Prompt

MARGIN_TOKENS = 64
_CHARS_PER_TOKEN = 5  # a first guess
_KEPT_CHARS = 256  # at the end that is dropped, for the special tokens that may be spelled there
# Digits may be grouped from the right, and white space is split at its last newline.
_DEPENDS_ON_ITS_END = re.compile(r"\d+|\s+|")
# Repeated characters are merged from the left.
_DEPENDS_ON_ITS_START = re.compile(r"[^\W_]+|[\W_]+|")

Encode = Callable[[str], Prompt]


@dataclass(frozen=True)
class Truncation:
    tokens: int
    keeps_end: bool = True

    def of(self, ids: Ids) -> Ids:
        return ids[-self.tokens :] if self.keeps_end else ids[: self.tokens]


def first_part(text: str, tokens: int, encode: Encode) -> tuple[str, Prompt]:
    """Returns a prefix whose first `tokens` tokens are the whole text's, and its encoding."""
    return _part(text, tokens, encode, lambda size: text[: _after(_DEPENDS_ON_ITS_END, text, size)])


def pretruncate(text: str, truncation: Truncation, encode: Encode) -> str:
    """Returns a shorter text that is truncated to the same ids."""
    tokens = truncation.tokens
    if len(text) < 4 * _CHARS_PER_TOKEN * (tokens + MARGIN_TOKENS):  # the search would not pay
        return text
    if not truncation.keeps_end:
        part, _ = first_part(text, tokens, encode)
        return part + text[max(len(part), len(text) - _KEPT_CHARS) :]
    backwards = text[::-1]
    part, _ = _part(
        text, tokens, encode, lambda size: text[-_after(_DEPENDS_ON_ITS_START, backwards, size) :]
    )
    return text[: min(_KEPT_CHARS, len(text) - len(part))] + part


def _part(text: str, tokens: int, encode: Encode, cut: Callable[[int], str]) -> tuple[str, Prompt]:
    size = _CHARS_PER_TOKEN * (tokens + MARGIN_TOKENS)
    while True:
        prompt = encode(part := cut(min(size, len(text))))
        if len(part) == len(text) or len(prompt.ids) > tokens + MARGIN_TOKENS:
            return part, prompt
        size = 2 * len(part)


def _after(run: re.Pattern[str], text: str, start: int) -> int:
    """The offset one character beyond the end of the run at `start`."""
    found = run.match(text, start)
    assert found is not None
    return found.end() + 1
