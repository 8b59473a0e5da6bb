"""Tokenises a prompt together with each of its choices, and finds where scoring begins."""

import numpy as np

from logprobe_workers.messages.errors import too_long
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.tokens.decoding import Prompt
from logprobe_workers.text.tokens.encoding import Encoder

# Only the end of a long prompt is tokenised again with each choice.
_TAIL_TOKENS = 64
_ANCHOR_TOKENS = 32


def join_choices(
    encoder: Encoder,
    prompt: Prompt,
    choices: list[str],
    special: bool,
    window: int,
    params: tuple[str, str],  # the request fields of the prompt and the choices
) -> tuple[Ids, list[Ids], str]:
    """Returns the ids that all choices share, each choice's ids, and the prompt text in those."""
    assert prompt.text_offsets is not None
    if len(prompt.ids) > 2 * _TAIL_TOKENS:
        tail = prompt.text[prompt.text_offsets[-_TAIL_TOKENS] :]
        [alone] = encoder.encode([tail], special_tokens=False, offsets=False)
        context, continuations, moved = _join(encoder, tail, choices, False, window, params)
        # The tail stands in for the prompt only if, some way in, both have the same tokens and
        # no choice disturbs the first half of those.
        lead = len(alone.ids) - _ANCHOR_TOKENS
        kept = lead + _ANCHOR_TOKENS // 2
        if (
            lead >= 0
            and np.array_equal(alone.ids[lead:], prompt.ids[-_ANCHOR_TOKENS:])
            and np.array_equal(context[:kept], alone.ids[:kept])
        ):
            context = np.concatenate([prompt.ids[:-_ANCHOR_TOKENS], context[lead:]])
            return context, continuations, moved
    return _join(encoder, prompt.text, choices, special, window, params)


def _join(
    encoder: Encoder,
    text: str,
    choices: list[str],
    special: bool,
    window: int,
    params: tuple[str, str],
) -> tuple[Ids, list[Ids], str]:
    first, prompt, rests = None, encoder.restore(text).encode(), []
    texts = (text + choice for choice in choices)
    for whole in encoder.encode(texts, special_tokens=special, offsets=True, closed=False):
        if len(whole.ids) > window:
            raise too_long(f"at least {len(whole.ids)}", window, params[1], f" with `{params[0]}`")
        if first is None:
            first, boundary = whole, len(whole.ids)
        boundary = min(boundary, _tokens_before(encoder, whole, prompt))
        differences = np.flatnonzero(whole.ids[:boundary] != first.ids[:boundary])
        boundary = int(differences[0]) if len(differences) else boundary
        rests.append((boundary, whole.ids[boundary:].copy()))  # a view would keep the prompt too
    assert first is not None
    assert first.text_offsets is not None
    moved = text[first.text_offsets[boundary] :] if boundary < len(first.ids) else ""
    continuations = [np.concatenate([first.ids[boundary:start], rest]) for start, rest in rests]
    return first.ids[:boundary], continuations, moved


def _tokens_before(encoder: Encoder, whole: Prompt, prompt: bytes) -> int:
    """How many tokens end within the `prompt`, with which the whole text begins."""
    assert whole.byte_offsets is not None
    count = max(0, int(np.searchsorted(whole.byte_offsets, len(prompt), side="right")) - 1)
    # The next token starts later than this one ends if the tokenizer drops a choice's first bytes.
    piece = encoder.vocabulary.known_bytes(whole.ids[count : count + 1])
    if piece and prompt.startswith(piece, int(whole.byte_offsets[count])):
        return count + 1
    # A lone dummy space has no width, and belongs to the text that follows it.
    while (
        count
        and whole.byte_offsets[count - 1] == whole.byte_offsets[count]
        and whole.ids[count - 1] not in encoder.vocabulary.special_ids
    ):
        count -= 1
    return count
