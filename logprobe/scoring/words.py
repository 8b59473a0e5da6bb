"""Computes the logprobs of words from those of their tokens.

A token carries the space before its word, so the tokens' sum is the chance that a word begins so,
and includes the chance that the word before it has ended. The correction moves that chance to the
word which ends (Pimentel and Meister 2024; Oh and Schuler 2024).
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator

from logprobe.aliases import Floats, Ids
from logprobe.results.tokens import Word


def words_of(
    text: str, text_offsets: Ids, pieces: list[bytes], logprobs: Floats, masses: Floats
) -> list[Word]:
    """Returns the words. `masses` is the log mass of word starts at each token and at the end."""

    def boundary(token: int) -> float:
        """Returns the log mass of a boundary here, or 0 if the space was in an earlier token."""
        if token == len(pieces):
            return 0 if text[-1].isspace() else float(masses[token])
        return float(masses[token]) if pieces[token].decode(errors="replace")[:1].isspace() else 0

    words, values = [], logprobs.tolist()
    for begin, end, first, last in _spans(text, text_offsets.tolist()):
        total = math.fsum(values[first:last])
        corrected = total + boundary(last) - boundary(first)
        words.append(Word(text[begin:end], begin, last - first, total, corrected))
    return words


def _spans(text: str, offsets: list[int]) -> Iterator[tuple[int, int, int, int]]:
    """Yields each word's range of characters and of tokens. White space goes with the word after
    it, and words that share a token are one."""
    found = [match.span() for match in re.finditer(r"\S+", text)]
    begin, first = None, 0
    for index, (start, end) in enumerate(found):
        begin = start if begin is None else begin
        last = bisect_left(offsets, end)
        if index + 1 == len(found) or (
            last < len(offsets) and offsets[last] <= found[index + 1][0]
        ):
            yield begin, end, first, last
            begin, first = None, last
