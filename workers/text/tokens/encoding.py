"""Encodes text to ids, with offsets into the text as it was sent."""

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
        self.restore: Callable[[str], str] = str  # undoes the escaping of a text
        plain, whole = self._bare.encode("a").ids, tokenizer("a")["input_ids"]
        at = next(i for i in range(len(whole)) if whole[i : i + len(plain)] == plain)
        self._opening: list[int] = whole[:at]
        self._closing: list[int] = whole[at + len(plain) :]

    def for_escaped_text(self, escaper: Escaper) -> "Encoder":
        escaped = copy.copy(self)
        escaped._tokenizer, escaped.restore = EscapedTokenizer(self._bare, escaper), escaper.restore
        return escaped

    def truncate(self, ids: Ids, truncation: Truncation) -> Prompt:
        """Truncates ids, keeping the special tokens at both ends if any other fits too."""
        opening = self._opening if ids[: len(self._opening)].tolist() == self._opening else []
        end = len(ids) - len(self._closing)
        closing = self._closing if ids[end:].tolist() == self._closing else []
        if (room := truncation.tokens - len(opening) - len(closing)) <= 0:
            return decode_prompt(truncation.of(ids), self.vocabulary)
        inner = replace(truncation, tokens=room).of(ids[len(opening) : len(ids) - len(closing)])
        kept, before, after = decode_prompt(inner, self.vocabulary), len(opening), len(closing)
        return replace(
            kept,
            ids=_with_ends(opening, inner, closing),
            text_offsets=_with_ends([0] * before, kept.text_offsets, [len(kept.text)] * after),
            byte_offsets=_with_ends([0] * before, kept.byte_offsets, [kept.byte_length] * after),
        )

    def fewest_tokens(self, characters: int) -> int:
        """A lower bound on the token count that costs no tokenising."""
        shrinkage = 1 if self._bare.normalizer is None else _MOST_COMPOSED
        return characters // (self.vocabulary.longest_piece * shrinkage)

    def encode(
        self, texts: Iterable[str], *, special_tokens: bool, offsets: bool, closed: bool = True
    ) -> Iterator[Prompt]:
        """Encodes the texts lazily, in batches, so that an overlong one can be refused before the
        rest are tokenised. `closed=False` omits the special tokens at a text's end."""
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
            starts = self._aligner.byte_offsets(data, self.vocabulary.pieces_of(ids), encoding)
            byte_offsets = _with_ends([0] * len(opening), starts, [len(data)] * len(closing))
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
        """Encodes text that follows other tokens, and so without SentencePiece's leading space."""
        plain: list[int] = self._tokenizer.encode(text).ids
        data = self.restore(text).encode()
        if not self.vocabulary.adds_leading_space or self.vocabulary.known_bytes(plain) == data:
            return plain
        anchored: list[int] = self._tokenizer.encode("\n" + text).ids
        tails = (anchored[skipped:] for skipped in (1, 2))
        return next((ids for ids in tails if self.vocabulary.known_bytes(ids) == data), plain)


def _with_ends(before: list[int], values: Ids | None, after: list[int]) -> Ids:
    assert values is not None
    return np.concatenate([np.array(before, np.int64), values, np.array(after, np.int64)])
