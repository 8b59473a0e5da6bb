"""Text to ids, with offsets into the text as it was sent."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models

from workers.messages.jobs import Ids
from workers.text.decoding import Prompt, character_offsets, character_starts, piece_starts
from workers.text.vocabulary import Vocabulary

# Unicode composition folds at most this many code points into one.
_MOST_COMPOSED = 4
_BATCH_CHARS = 256 * 1024


class Encoder:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        # The post-processor trims spaces off offsets, so a copy runs without it and the special
        # tokens that it would add are added here.
        self._bare = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._bare.post_processor = None
        self._bare.no_truncation()
        self._bare.no_padding()
        self.is_bpe = isinstance(self._bare.model, models.BPE)
        plain, framed = self._bare.encode("a").ids, tokenizer("a")["input_ids"]
        at = next(i for i in range(len(framed)) if framed[i : i + len(plain)] == plain)
        self._opening: list[int] = framed[:at]
        self._closing: list[int] = framed[at + len(plain) :]
        starts = (tokenizer.bos_token_id, tokenizer.eos_token_id, *sorted(vocabulary.eos_ids))
        self.start_id: int | None = next((token for token in starts if token is not None), None)

    def fewest_tokens(self, text: str) -> int:
        """A lower bound on the token count that costs no tokenising."""
        shrinkage = 1 if self._bare.normalizer is None else _MOST_COMPOSED
        return len(text) // (self.vocabulary.longest_piece * shrinkage)

    def encode(
        self, texts: Iterable[str], *, special_tokens: bool, offsets: bool, closed: bool = True
    ) -> Iterator[Prompt]:
        """Works a batch at a time, so that an overlong text can be refused before the rest is
        paid for. `closed=False` leaves out special tokens that go at a text's end."""
        for text, encoding in self._in_batches(texts):
            ids = encoding.ids
            opening = self._opening if special_tokens else []
            closing = self._closing if special_tokens and closed else []
            if ids[: len(opening)] == opening:
                opening = []
            if ids[len(ids) - len(closing) :] == closing:
                closing = []
            all_ids = np.array(opening + ids + closing, np.int64)
            if not offsets:
                yield Prompt(all_ids)
                continue
            data = text.encode()
            byte_offsets = np.concatenate(
                [
                    np.zeros(len(opening), np.int64),
                    self._byte_offsets(data, ids, encoding),
                    np.full(len(closing), len(data)),
                ]
            )
            text_offsets = character_offsets(data, byte_offsets)
            yield Prompt(all_ids, text, text_offsets, byte_offsets, len(data))

    def _in_batches(self, texts: Iterable[str]) -> Iterator[tuple[str, Any]]:
        batch, size = [], 0
        for text in texts:
            batch.append(text)
            size += len(text)
            if size > _BATCH_CHARS:
                yield from zip(batch, self._bare.encode_batch(batch), strict=True)
                batch, size = [], 0
        yield from zip(batch, self._bare.encode_batch(batch), strict=True)

    def encode_continuation(self, text: str) -> list[int]:
        """Ids for text that follows other tokens, so without SentencePiece's leading space."""
        plain: list[int] = self._bare.encode(text).ids
        if not self.vocabulary.adds_leading_space or self._spelling(plain) == text.encode():
            return plain
        anchored: list[int] = self._bare.encode("\n" + text).ids
        tails = (anchored[skipped:] for skipped in (1, 2))
        return next((ids for ids in tails if self._spelling(ids) == text.encode()), plain)

    def _pieces(self, ids: list[int]) -> list[bytes]:
        pieces = self.vocabulary.pieces
        return [pieces[token] if token < len(pieces) else b"" for token in ids]

    def _spelling(self, ids: list[int]) -> bytes:
        return b"".join(self._pieces(ids))

    def _byte_offsets(self, data: bytes, ids: list[int], encoding: Any) -> Ids:
        pieces = self._pieces(ids)
        spelled, starts = b"".join(pieces), piece_starts(pieces)
        if spelled == data:
            return starts
        if spelled == b" " + data:
            return np.maximum(starts - 1, 0)
        # The tokenizer changed the text. Its alignment gives each token's character, and the
        # token's own bytes say how far into that character it begins.
        characters = np.array([start for start, _ in encoding.offsets], np.int64)
        # A vocabulary without some lead byte drops it, so the spelling may begin mid-character.
        sent, normalised = character_starts(data), np.append(0, character_starts(spelled))
        into = starts - normalised[np.searchsorted(normalised, starts, side="right") - 1]
        last_byte = np.append(sent[1:] - 1, len(data))[characters]
        return np.maximum.accumulate(np.minimum(sent[characters] + into, last_byte))
