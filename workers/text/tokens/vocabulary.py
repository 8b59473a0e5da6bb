"""The id -> bytes table. Bytes come from the vocabulary itself, never from decoded text."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logprobe_workers.messages.jobs import Ids


@dataclass(frozen=True)
class Vocabulary:
    pieces: tuple[bytes, ...]  # one per logit; empty for an id that the tokenizer lacks
    special_ids: frozenset[int]
    eos_ids: frozenset[int]
    adds_leading_space: bool  # SentencePiece's dummy prefix

    def __len__(self) -> int:
        return len(self.pieces)

    def join(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, ids))

    def pieces_of(self, ids: Iterable[int]) -> list[bytes]:
        """The bytes of a tokenizer's ids, with none for an id that the model lacks."""
        return [self.pieces[token] if token < len(self.pieces) else b"" for token in ids]

    def known_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(self.pieces_of(ids))

    def decode(self, ids: Iterable[int]) -> str:
        """The text that encodes to these ids: without the space that encoding puts in front."""
        text = self.join(ids).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_leading_space else text

    @cached_property
    def ids_by_piece(self) -> dict[bytes, list[int]]:
        """Maps bytes to their ids, in rising order. With byte fallback there can be two."""
        table: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.pieces):
            if piece:
                table.setdefault(piece, []).append(token)
        return table

    @cached_property
    def special_spellings(self) -> tuple[str, ...]:
        """The texts of the special tokens, longest first."""
        pieces = self.pieces_of(self.special_ids)
        return tuple(sorted((p.decode(errors="replace") for p in pieces if p), key=len)[::-1])

    @cached_property
    def special_endings(self) -> frozenset[str]:
        return frozenset(spelling[-1] for spelling in self.special_spellings)

    @cached_property
    def word_starts(self) -> Ids:
        """The tokens that begin with white space, and those that end a text."""
        firsts = (piece[:4].decode(errors="replace")[:1] for piece in self.pieces)
        spaced = [token for token, first in enumerate(firsts) if first.isspace()]
        return np.array(sorted({*spaced, *self.eos_ids}), np.int64)

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.pieces))


NO_VOCABULARY = Vocabulary((), frozenset(), frozenset(), False)  # for work on ids alone
