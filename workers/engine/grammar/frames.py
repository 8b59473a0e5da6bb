"""The grammar of a split reply: a free thought, then content or calls."""

import re

from logprobe_workers.engine.grammar.lark import ANY_TOKEN, Rules, literal, spelled
from logprobe_workers.engine.grammar.parameters import TaggedParameters
from logprobe_workers.engine.grammar.schema import prepared
from logprobe_workers.messages.replies import CallSyntax, ReplyStructure

_PLAIN_NAME = re.compile(r"[\w.-]+")


def add_frame(rules: Rules, frame: ReplyStructure, content: str | None, after_space: bool) -> None:
    """Adds the whole grammar to `rules`. `content` is the content's rule, or None for any text."""
    rules.add("SPACE", r"/[ \n]{1,4}/")
    call = _call(rules, frame) if frame.call_opening else ""
    if content is None and frame.content_opening == () and call:
        _add_free_reply(rules, frame, call)
        return
    replies = []
    if frame.content_opening is not None:
        replies.append(f"{spelled(frame.content_opening)} {content or 'TEXT'}")
    if call:
        opened = rules.add("call", f"{spelled(frame.call_opening)} {call}")
        replies.append(opened + " (SPACE? call)*" * (not frame.has_one_call))
    rules.add("reply", " | ".join(replies))
    start = '" "? ' * after_space
    if frame.thought is not None:
        opening, closing = frame.thought
        rules.until("thought", "TEXT", closing)
        start = f"{start}({spelled(opening)} thought SPACE?)?" if opening else "thought SPACE?"
    rules.add("start", f"{start} reply")


def _add_free_reply(rules: Rules, frame: ReplyStructure, call: str) -> None:
    """Any text, in which a call that has opened goes on by its rule, unless it is in a thought."""
    spans = [f"{rules.until('calling', 'TEXT', frame.call_opening)} {call}"]
    ending, start = "TEXT", "reply"
    if frame.thought is not None:
        opening, closing = frame.thought
        rules.until("thought", "TEXT", closing)
        if opening:
            spans.append(f"{rules.until('thinking', 'TEXT', opening)} thought")
            ending = "thinking? TEXT"
        else:
            start = "TEXT | thought reply"
    rules.add("reply", f"({' | '.join(spans)})* {ending}")
    rules.add("start", start)


def _call(rules: Rules, frame: ReplyStructure) -> str:
    """The rule for all of a call that follows its opening."""
    if (syntax := frame.call_syntax) is not None:
        tools = rules.add("tool", " | ".join(_named_first(rules, frame, syntax)))
        return f"{spelled(syntax.before_name)} {tools} {spelled(syntax.closing)}"
    if not frame.call_closing:
        return f"({ANY_TOKEN})*"
    named = (
        f'{literal(literal(name))} /, ?"arguments": ?/ {rules.json(prepared(schema))}'
        for name, schema in frame.tools
    )
    rules.add("tool", " | ".join(named))
    return rf'SPACE? /\{{"name": ?/ tool "}}" SPACE? {spelled(frame.call_closing)}'


def _named_first(rules: Rules, frame: ReplyStructure, syntax: CallSyntax) -> list[str]:
    """Each tool's rule, where the name stands before the arguments and outside any JSON."""
    tagged, tools = syntax.parameter and TaggedParameters(rules, syntax.parameter), []
    for name, source in frame.tools:
        try:
            if not _PLAIN_NAME.fullmatch(name):
                raise ValueError("its name may have only letters, digits, `_`, `.` and `-`.")
            arguments = (tagged.rule if tagged else rules.json)(prepared(source))
        except ValueError as error:
            raise ValueError(f"for the tool {name[:64]!r}, {error}") from error
        tools.append(f"{literal(name)} {spelled(syntax.after_name)} {arguments}")
    return tools
