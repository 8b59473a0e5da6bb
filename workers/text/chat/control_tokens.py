"""Finds which of a tokenizer's added tokens give a conversation its structure."""

from typing import Any

from logprobe_workers.text.chat.probes import THOUGHT_TAG, Probes
from logprobe_workers.text.tokens.escaping import Escaper

_BRACKETED_THOUGHT_TAGS = ("[THINK]", "[/THINK]")  # Mistral's


def find_escaper(tokenizer: Any, probes: Probes) -> Escaper:
    backend = tokenizer.backend_tokenizer
    # A letter of the model's alphabet, such as a `!` that pads, has no other spelling as text.
    added = [
        token
        for token in backend.get_added_tokens_decoder().values()
        if len(token.content) > 1 or backend.model.token_to_id(token.content) is None
    ]
    special = {token.content for token in added if token.special and token.content.strip()}
    # Some turns are marked by added tokens that are not special. Others of those are only words,
    # signs or white space, which a template may well write too.
    plain = {token.content for token in added if _is_markup(token.content.strip())} - special
    thought_tags = {
        name
        for name in special | plain
        if THOUGHT_TAG.fullmatch(name) or name in _BRACKETED_THOUGHT_TAGS
    }
    written = {name for name in plain if name in probes.own_text}
    tool_tags = {name for name in plain if name in probes.text_around_tools}
    return Escaper((special | written) - thought_tags, thought_tags | tool_tags)


def _is_markup(name: str) -> bool:
    return len(name) > 2 and not name.isalnum()
