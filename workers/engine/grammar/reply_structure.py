"""The grammar of a reply with parts: free reasoning, then content or tool calls."""

import re

from logprobe_workers.engine.grammar.lark import ANY_TOKEN, Rules, literal, to_lark
from logprobe_workers.engine.grammar.parameters import TaggedParameters
from logprobe_workers.engine.grammar.schema import prepared
from logprobe_workers.messages.replies import CallSyntax, ReplyStructure

_PLAIN_NAME = re.compile(r"[\w.-]+")


def add_reply_structure(
    rules: Rules, reply: ReplyStructure, content: str | None, after_space: bool
) -> None:
    """Adds the whole grammar to `rules`. `content` is the content's rule, or None for any text."""
    rules.add("SPACE", r"/[ \n]{1,4}/")
    call = _call(rules, reply) if reply.call_opening else ""
    if content is None and reply.content_opening == () and call:
        _add_free_reply(rules, reply, call)
        return
    replies = []
    if reply.content_opening is not None:
        replies.append(f"{to_lark(reply.content_opening)} {content or 'TEXT'}")
    if call:
        opened = rules.add("call", f"{to_lark(reply.call_opening)} {call}")
        replies.append(opened + " (SPACE? call)*" * (not reply.has_one_call))
    rules.add("reply", " | ".join(replies))
    start = '" "? ' * after_space
    if reply.thought is not None:
        opening, closing = reply.thought
        rules.until("thought", "TEXT", closing)
        start = f"{start}({to_lark(opening)} thought SPACE?)?" if opening else "thought SPACE?"
    rules.add("start", f"{start} reply")


def _add_free_reply(rules: Rules, reply: ReplyStructure, call: str) -> None:
    """Allows any text, but a call that opens outside the reasoning must follow its rule."""
    spans = [f"{rules.until('calling', 'TEXT', reply.call_opening)} {call}"]
    ending, start = "TEXT", "reply"
    if reply.thought is not None:
        opening, closing = reply.thought
        rules.until("thought", "TEXT", closing)
        if opening:
            spans.append(f"{rules.until('thinking', 'TEXT', opening)} thought")
            ending = "thinking? TEXT"
        else:
            start = "TEXT | thought reply"
    rules.add("reply", f"({' | '.join(spans)})* {ending}")
    rules.add("start", start)


def _call(rules: Rules, reply: ReplyStructure) -> str:
    """The rule for all of a call that follows its opening."""
    if (syntax := reply.call_syntax) is not None:
        tools = rules.add("tool", " | ".join(_named_first(rules, reply, syntax)))
        return f"{to_lark(syntax.before_name)} {tools} {to_lark(syntax.closing)}"
    if not reply.call_closing:
        return f"({ANY_TOKEN})*"
    named = (
        f'{literal(literal(name))} /, ?"arguments": ?/ {rules.json(prepared(schema))}'
        for name, schema in reply.tools
    )
    rules.add("tool", " | ".join(named))
    return rf'SPACE? /\{{"name": ?/ tool "}}" SPACE? {to_lark(reply.call_closing)}'


def _named_first(rules: Rules, reply: ReplyStructure, syntax: CallSyntax) -> list[str]:
    """Each tool's rule, where the name stands before the arguments and outside any JSON."""
    tagged, tools = syntax.parameter and TaggedParameters(rules, syntax.parameter), []
    for name, source in reply.tools:
        try:
            if not _PLAIN_NAME.fullmatch(name):
                raise ValueError("its name may have only letters, digits, `_`, `.` and `-`.")
            arguments = (tagged.rule if tagged else rules.json)(prepared(source))
        except ValueError as error:
            raise ValueError(f"for the tool {name[:64]!r}, {error}") from error
        tools.append(f"{literal(name)} {to_lark(syntax.after_name)} {arguments}")
    return tools
