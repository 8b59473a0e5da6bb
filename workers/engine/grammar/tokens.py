"""The vocabulary as llguidance is to see it.

By itself it takes every added token such as <think> for a control token, and then fails on a
grammar that spells one. Here a token that shows in the text is text, and the spelling of a special
token is written with ordinary ones.
"""

from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from logprobe_workers.text.tokens.encoding import Encoder
from logprobe_workers.text.tokens.vocabulary import Vocabulary

_NO_TEXT = b"\xff"  # llguidance's mark of a special token


def grammar_tokenizer(tokenizer: Any, vocabulary: Vocabulary) -> LLTokenizer:
    tokens = _Tokens(tokenizer, vocabulary)
    return LLTokenizer(TokenizerWrapper(tokens), eos_token=sorted(vocabulary.eos_ids))


class _Tokens:
    bos_token_id = None

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._encoder = Encoder(tokenizer, vocabulary, spells_special_tokens=True)
        self._hidden = vocabulary.special_ids | vocabulary.eos_ids
        self.eos_token_id = min(vocabulary.eos_ids)
        self.tokens = [
            _NO_TEXT + piece if token in self._hidden else piece
            for token, piece in enumerate(vocabulary.pieces)
        ]

    def __call__(self, data: bytes) -> list[int]:
        """The tokens of text that a grammar forces. Without any, llguidance forces none."""
        ids = self._encoder.encode_continuation(data.decode())
        known = [self.tokens[token] for token in ids if token < len(self.tokens)]
        if b"".join(known) == data:
            return ids
        # The tokenizer would change this text, as by composing its accents.
        single = [self._encoder.vocabulary.ids_by_piece.get(bytes([byte])) for byte in data]
        return [found[0] for found in single if found] if all(single) else []
