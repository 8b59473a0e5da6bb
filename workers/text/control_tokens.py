"""Finds which of a tokenizer's added tokens give a conversation its structure."""

from typing import Any

from workers.text.escaping import Escaper
from workers.text.template_probes import THOUGHT_TAG, Probes

_BRACKETED_THOUGHT_TAGS = ("[THINK]", "[/THINK]")  # Mistral's


def find_escaper(tokenizer: Any, probes: Probes) -> Escaper:
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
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
    around_tools = {name for name in plain if name in probes.text_around_tools}
    return Escaper((special | written) - thought_tags, thought_tags, around_tools)


def _is_markup(name: str) -> bool:
    return len(name) > 2 and not name.isalnum()
