"""Turns tokens into text one at a time, and says where in the text each token begins."""

import codecs
from dataclasses import dataclass

import numpy as np

from logprobe_workers.messages.images import Images
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.messages.replies import ParserState
from logprobe_workers.text.tokens.vocabulary import Vocabulary


@dataclass(frozen=True)
class Prompt:
    """Token ids with the text they stand for. Offsets are present only where asked for."""

    ids: Ids
    text: str = ""
    text_offsets: Ids | None = None  # in code points; pieces of one character share its offset
    byte_offsets: Ids | None = None
    byte_length: int = 0  # of the tokens' bytes; a U+FFFD in `text` may stand for fewer
    parser_state: ParserState | None = None  # set if its reply will be parsed
    images: Images = ()


class Decoder:
    """Incremental UTF-8 decoding in which invalid bytes become U+FFFD."""

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.length = 0

    @property
    def unfinished(self) -> bytes:
        """The bytes of an incomplete character at the end."""
        return self._utf8.getstate()[0]

    def push(self, piece: bytes) -> tuple[int, str]:
        """Returns the offset of the character with the piece's first byte, and the new text."""
        if not piece:
            return self.length, ""
        # The first byte goes alone: it either continues the open character or breaks it off.
        text = self._utf8.decode(piece[:1])
        offset = self.length + len(text) - (not self.unfinished)
        text += self._utf8.decode(piece[1:])
        self.length += len(text)
        return offset, text

    def finish(self) -> str:
        text = self._utf8.decode(b"", final=True)
        self.length += len(text)
        return text


def decode_prompt(ids: Ids, vocabulary: Vocabulary) -> Prompt:
    """Computes the text and offsets of a prompt that was given as ids."""
    pieces = [vocabulary.pieces[token] for token in ids.tolist()]
    data, byte_offsets = b"".join(pieces), piece_starts(pieces)
    try:
        text, offsets = data.decode(), character_offsets(data, byte_offsets)
    except UnicodeDecodeError:
        text, decoder = data.decode(errors="replace"), Decoder()
        offsets = np.array([decoder.push(piece)[0] for piece in pieces], np.int64)
    return Prompt(ids, text, offsets, byte_offsets, len(data))


def piece_starts(pieces: list[bytes]) -> Ids:
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    return np.cumsum(lengths) - lengths


def character_starts(data: bytes) -> Ids:
    """The byte offset of every character of valid UTF-8, and of its end."""
    return np.flatnonzero(np.frombuffer(data + b"\0", np.uint8) & 0xC0 != 0x80)


def character_offsets(data: bytes, byte_offsets: Ids) -> Ids:
    if data.isascii():
        return byte_offsets
    return np.searchsorted(character_starts(data), byte_offsets, side="right") - 1
