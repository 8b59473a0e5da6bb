"""Text to ids, with offsets into the text as it was sent."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models

from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.tokens.decoding import Prompt, character_offsets, decode_prompt
from logprobe_workers.text.tokens.escaped_tokenizer import EscapedTokenizer
from logprobe_workers.text.tokens.escaping import Escaper
from logprobe_workers.text.tokens.offsets import Aligner
from logprobe_workers.text.tokens.truncating import Truncation
from logprobe_workers.text.tokens.vocabulary import Vocabulary

# Unicode composition folds at most this many code points into one.
_MOST_COMPOSED = 4
_BATCH_CHARS = 256 * 1024


class Encoder:
    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, *, spells_special_tokens: bool = False
    ) -> None:
        self.vocabulary = vocabulary
        # The post-processor trims spaces off offsets, so a copy runs without it and the special
        # tokens that it would add are added here.
        self._bare = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._bare.encode_special_tokens = spells_special_tokens
        self._bare.post_processor = None
        self._bare.no_truncation()
        self._bare.no_padding()
        self.is_bpe = isinstance(self._bare.model, models.BPE)
        self._aligner = Aligner(vocabulary, self.is_bpe and self._bare.model.unk_token is None)
        self._tokenizer: Tokenizer | EscapedTokenizer = self._bare
        self.restore: Callable[[str], str] = str  # gives a text as it was before it was escaped
        plain, framed = self._bare.encode("a").ids, tokenizer("a")["input_ids"]
        at = next(i for i in range(len(framed)) if framed[i : i + len(plain)] == plain)
        self._opening: list[int] = framed[:at]
        self._closing: list[int] = framed[at + len(plain) :]

    def for_escaped_text(self, escaper: Escaper) -> "Encoder":
        escaped = copy.copy(self)
        escaped._tokenizer, escaped.restore = EscapedTokenizer(self._bare, escaper), escaper.restore
        return escaped

    def truncate(self, ids: Ids, truncation: Truncation) -> Prompt:
        """The special tokens at a text's two ends stay, unless nothing else would."""
        opening = self._opening if ids[: len(self._opening)].tolist() == self._opening else []
        closing = (
            self._closing if ids[len(ids) - len(self._closing) :].tolist() == self._closing else []
        )
        if (room := truncation.tokens - len(opening) - len(closing)) <= 0:
            return decode_prompt(truncation.of(ids), self.vocabulary)
        inner = replace(truncation, tokens=room).of(ids[len(opening) : len(ids) - len(closing)])
        kept = decode_prompt(inner, self.vocabulary)

        def framed(column: Ids | None, before: object, after: object) -> Ids:
            assert column is not None
            ends = np.full(len(opening), before, np.int64), np.full(len(closing), after, np.int64)
            return np.concatenate([ends[0], column, ends[1]])

        return replace(
            kept,
            ids=framed(inner, opening, closing),
            text_offsets=framed(kept.text_offsets, 0, len(kept.text)),
            byte_offsets=framed(kept.byte_offsets, 0, kept.byte_length),
        )

    def fewest_tokens(self, characters: int) -> int:
        """A lower bound on the token count that costs no tokenising."""
        shrinkage = 1 if self._bare.normalizer is None else _MOST_COMPOSED
        return characters // (self.vocabulary.longest_piece * shrinkage)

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
            data = self.restore(text).encode()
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
                yield from zip(batch, self._tokenizer.encode_batch(batch), strict=True)
                batch, size = [], 0
        yield from zip(batch, self._tokenizer.encode_batch(batch), strict=True)

    def encode_continuation(self, text: str) -> list[int]:
        """Ids for text that follows other tokens, so without SentencePiece's leading space."""
        plain: list[int] = self._tokenizer.encode(text).ids
        data = self.restore(text).encode()
        if not self.vocabulary.adds_leading_space or self._spelling(plain) == data:
            return plain
        anchored: list[int] = self._tokenizer.encode("\n" + text).ids
        tails = (anchored[skipped:] for skipped in (1, 2))
        return next((ids for ids in tails if self._spelling(ids) == data), plain)

    def _pieces(self, ids: list[int]) -> list[bytes]:
        pieces = self.vocabulary.pieces
        return [pieces[token] if token < len(pieces) else b"" for token in ids]

    def _spelling(self, ids: list[int]) -> bytes:
        return b"".join(self._pieces(ids))

    def _byte_offsets(self, data: bytes, ids: list[int], encoding: Any) -> Ids:
        return self._aligner.byte_offsets(data, self._pieces(ids), encoding)
