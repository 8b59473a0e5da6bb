"""Counts the work of the tokenizer."""

from contextlib import contextmanager

import pytest

from logprobe_workers.text.tokens.encoding import Encoder


@contextmanager
def tokenised_characters():
    """Yields a list that gets the length of every text that is encoded."""
    counts, encode = [], Encoder.encode

    def counting(encoder, texts, **options):
        texts = list(texts)
        counts.extend(map(len, texts))
        return encode(encoder, texts, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Encoder, "encode", counting)
        yield counts
