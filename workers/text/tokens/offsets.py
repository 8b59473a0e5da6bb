"""Finds the byte of a text at which each of its tokens begins, also where the tokenizer has changed
the text or dropped some of it."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.tokens.decoding import character_starts, piece_starts
from logprobe_workers.text.tokens.vocabulary import Vocabulary


class Aligner:
    def __init__(self, vocabulary: Vocabulary, drops_unknown: bool) -> None:
        """`drops_unknown` is true for a BPE without an unknown token, which skips what it lacks."""
        self._vocabulary, self._drops_unknown = vocabulary, drops_unknown

    def byte_offsets(self, data: bytes, pieces: list[bytes], encoding: Any) -> Ids:
        spelled, starts = b"".join(pieces), piece_starts(pieces)
        if spelled == data:
            return starts
        if spelled == b" " + data:
            return np.maximum(starts - 1, 0)
        sent = character_starts(data)
        kept = np.flatnonzero(self._is_kept(data, sent))
        positions, left = np.append(kept, len(data)), np.frombuffer(data, np.uint8)[kept].tobytes()
        if spelled in (left, b" " + left):
            return positions[np.maximum(starts - (len(spelled) - len(left)), 0)]
        # The tokenizer changed the text. Its alignment gives each token's character, and the
        # token's own bytes say how far into that character it begins.
        characters = np.array([start for start, _ in encoding.offsets], np.int64)
        # A vocabulary without some lead byte drops it, so the spelling may begin mid-character.
        normalised = np.append(0, character_starts(spelled))
        into = starts - normalised[np.searchsorted(normalised, starts, side="right") - 1]
        last_byte = np.append(sent[1:] - 1, len(data))[characters]
        offsets: Ids = np.minimum(sent[characters] + into, last_byte)
        if len(kept) < len(data):
            # Within a word, that alignment counts only the bytes that were kept.
            words = np.array(encoding.word_ids, np.int64)
            word_starts = offsets[np.searchsorted(words, words)]
            ranks = np.searchsorted(kept, word_starts) + offsets - word_starts
            offsets = positions[np.minimum(ranks, len(kept))]
        return np.maximum.accumulate(offsets)

    def _is_kept(self, data: bytes, character_starts: Ids) -> NDArray[np.bool_]:
        if not self._drops_unknown:
            return np.ones(len(data), np.bool_)
        known_bytes, known_characters = self._alphabet
        characters = np.frombuffer(data.decode().encode("utf-32-le"), "<u4")
        whole = np.isin(characters, known_characters).repeat(np.diff(character_starts))
        return whole | np.isin(np.frombuffer(data, np.uint8), known_bytes)

    @cached_property
    def _alphabet(self) -> tuple[Ids, Ids]:
        """The bytes, and the code points, that are tokens by themselves."""
        short = [piece for piece in self._vocabulary.pieces if len(piece) <= 4]
        texts = ((piece.decode(errors="ignore"), piece) for piece in short)
        characters = [ord(text) for text, raw in texts if len(text) == 1 and text.encode() == raw]
        single = [piece[0] for piece in short if len(piece) == 1]
        return np.array(single, np.int64), np.array(characters, np.int64)
