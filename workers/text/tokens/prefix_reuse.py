"""Tokenises prompts one after another, reusing the tokens of a prefix that they share."""

from bisect import bisect_left

import numpy as np

from logprobe_workers.text.tokens.decoding import Prompt
from logprobe_workers.text.tokens.encoding import Encoder

_ANCHOR_TOKENS = 32
_LAST_TOKENS = 2  # of the shared text, which often join what follows


class PrefixReusingEncoder:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._latest: dict[bool, Prompt] = {}

    def encode(self, text: str, special_tokens: bool) -> Prompt:
        """Returns ids and text offsets, without the special tokens that go at a text's end."""
        known, prompt = self._latest.get(special_tokens), None
        if known is not None and self._encoder.is_bpe:
            prompt = self._splice(known, text)
        self._latest[special_tokens] = prompt = prompt or self._whole(text, special_tokens)
        return prompt

    def _whole(self, text: str, special_tokens: bool) -> Prompt:
        [prompt] = self._encoder.encode(
            [text], special_tokens=special_tokens, offsets=True, closed=False
        )
        return prompt

    def _splice(self, known: Prompt, text: str) -> Prompt | None:
        """Joins the ids of `known`, up to an anchor in the shared text, with those of the rest.

        A BPE encoding is the only one in which every two neighbours would stay as they are if
        encoded alone, so two that agree on the anchor can be joined there. The anchor lies as far
        from the tail's start, and from the first difference, as it is long, unless it must be
        longer to hold the end of a word.
        """
        offsets = known.text_offsets
        assert offsets is not None
        shared = int(np.searchsorted(offsets, _shared_characters(known.text, text)))
        if shared <= 4 * _ANCHOR_TOKENS:
            return None
        cut, position = offsets[[shared - 3 * _ANCHOR_TOKENS, shared - 2 * _ANCHOR_TOKENS]]
        start = int(np.searchsorted(offsets, position))
        anchor = slice(start, start + _ANCHOR_TOKENS)
        if _is_one_run(text[position : offsets[anchor.stop]]):  # it may end before the difference
            anchor = slice(start, shared - _LAST_TOKENS)
            if _is_one_run(text[position : offsets[anchor.stop]]):
                return None
        tail = self._whole(text[cut:], special_tokens=False)
        assert tail.text_offsets is not None
        lead = int(np.searchsorted(tail.text_offsets, position - cut))
        ids = np.concatenate([known.ids[:start], tail.ids[lead:]])
        text_offsets = np.concatenate([offsets[:start], tail.text_offsets[lead:] + cut])
        if np.array_equal(ids[anchor], known.ids[anchor]) and np.array_equal(
            text_offsets[anchor], offsets[anchor]
        ):
            return Prompt(ids, text, text_offsets)
        return None


def _is_one_run(text: str) -> bool:
    """Whether all or none of it is alphanumeric. How such a run splits can depend on its ends."""
    return len({character.isalnum() for character in text}) < 2


def _shared_characters(left: str, right: str) -> int:
    ends = range(min(len(left), len(right)))
    return bisect_left(ends, True, key=lambda end: not left.startswith(right[: end + 1]))
