"""The id -> bytes table. Bytes come from the vocabulary itself, never from decoded text."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.jobs import Ids

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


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

    def decode(self, ids: Iterable[int]) -> str:
        """The text that encodes to these ids: without the space that encoding puts in front."""
        text = self.join(ids).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_leading_space else text

    @cached_property
    def ids_by_piece(self) -> dict[bytes, list[int]]:
        """Ids in rising order. With byte fallback, one spelling can belong to two."""
        table: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.pieces):
            if piece:
                table.setdefault(piece, []).append(token)
        return table

    @cached_property
    def special_spellings(self) -> tuple[str, ...]:
        """Longest first."""
        pieces = (self.pieces[token] for token in self.special_ids if token < len(self))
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


def read_vocabulary(backend: Any, size: int, eos_ids: Iterable[int]) -> Vocabulary:
    """Build the table for a model with `size` logits from a `tokenizers.Tokenizer`."""
    description = json.loads(backend.to_str())
    decoders = {step["type"]: step for step in _steps(description["decoder"])}
    byte_level = "ByteLevel" in decoders
    if "WordPiece" in decoders or "BPEDecoder" in decoders or not decoders:
        raise StartupError(
            "The tokenizer is neither byte-level nor SentencePiece, so its tokens have no exact "
            "bytes."
        )
    marker = decoders.get("Metaspace", {}).get("replacement", "▁")
    byte_fallback = "ByteFallback" in decoders or description["model"].get("byte_fallback")
    alphabet = _byte_level_alphabet()
    added = backend.get_added_tokens_decoder()

    def spell(token: int, name: str) -> bytes:
        if byte_level:
            if token in added or not alphabet.keys() >= set(name):
                return name.encode()
            return bytes(alphabet[character] for character in name)
        if byte_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        if token in added and added[token].special:
            return name.encode()
        return name.replace(marker, " ").encode()

    pieces = [b""] * size
    for name, token in backend.get_vocab(with_added_tokens=True).items():
        if token < size:
            pieces[token] = spell(token, name)
    probe = backend.encode("a", add_special_tokens=False).ids
    return Vocabulary(
        pieces=tuple(pieces),
        special_ids=frozenset(token for token, entry in added.items() if entry.special),
        eos_ids=frozenset(token for token in eos_ids if 0 <= token < size),
        adds_leading_space=b"".join(pieces[token] for token in probe if token < size) == b" a",
    )


def _steps(decoder: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if decoder is not None:
        yield decoder
        for inner in decoder.get("decoders", ()):
            yield from _steps(inner)


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes visible Latin-1 bytes as themselves and the rest from U+0100 up."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    hidden = sorted(set(range(256)) - visible)
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + place): byte for place, byte in enumerate(hidden)
    }
