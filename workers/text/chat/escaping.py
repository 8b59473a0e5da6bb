"""Finds the control tokens that give a conversation its structure, and escapes them in messages."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.chat.probes import THOUGHT_TAG, Probes
from logprobe_workers.text.tokens.escaping import Escape, Escaper

_BRACKETED_THOUGHT_TAGS = ("[THINK]", "[/THINK]")  # Mistral's
_TAG_ROLES = ("assistant", "system", "developer")  # in whose turns tags stay tokens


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
    written = {name for name in plain if name in probes.markup_sample}
    tool_tags = {name for name in plain if name in probes.text_around_tools}
    return Escaper((special | written) - thought_tags, thought_tags | tool_tags)


def _is_markup(name: str) -> bool:
    return len(name) > 2 and not name.isalnum()


def render_escaped(
    escaper: Escaper, render: Callable[[Conversation], str], source: Conversation, only_tools: bool
) -> str:
    """Renders the conversation with the control tokens in its texts escaped. Tools, calls and
    results are never the user's own words, so they are escaped even with `only_tools`."""

    def text_of(conversation: Conversation) -> str:
        text = render(conversation)
        # A template that prints a list or an object with Python's `repr` spells a stand-in out.
        for stand_in in escaper.stand_ins.values():
            if (spelled := ascii(stand_in)[1:-1]) in text and spelled not in repr(source):
                text = text.replace(spelled, stand_in)
        return text

    text = text_of(escaped := _escaped(escaper, source, escaper.text, escaper.reply, only_tools))
    # A template that deletes words, such as `/think`, joins what stood around them. So it is
    # tried with every sign escaped that could begin a name, which must give no fewer tokens.
    strict = _escaped(escaper, escaped, escaper.every_sign, escaper.every_sign, only_tools)
    if strict != escaped:
        with suppress(RequestError):
            other = text_of(strict)
            has_fewer = len(escaper.finder.findall(other)) < len(escaper.finder.findall(text))
            if has_fewer and escaper.restore(other) == escaper.restore(text):
                return other
    return text


def _escaped(
    escaper: Escaper, source: Conversation, text: Escape, reply: Escape, only_tools: bool
) -> Conversation:
    def field(role: str, key: str, value: Any) -> Any:
        if key == "role" and role.isalpha():
            return role
        if role == "tool" or key == "tool_calls":
            return escaper.nested(value, text)
        return value if only_tools else escaper.nested(value, reply if role in _TAG_ROLES else text)

    messages = (
        {key: field(message["role"], key, value) for key, value in message.items()}
        for message in source.messages
    )
    variables = source.template_arguments
    return replace(
        source,
        messages=tuple(messages),
        tools=tuple(escaper.nested(tool, text) for tool in source.tools),
        template_arguments=variables if only_tools else escaper.nested(variables, reply),
    )
