"""The grammar of a split reply, in llguidance's Lark: a free thought, then content or calls."""

import json
from collections.abc import Callable

from workers.messages.replies import Frame, Mark


def frame_rules(frame: Frame, after_space: bool, token: Callable[[int], str]) -> str:
    """It refers to the grammars `content` and `tool0`, `tool1` and so on. `token` writes an id,
    or for -1 any token."""

    def spelled(mark: Mark) -> str:
        return " ".join(_text(part) if isinstance(part, str) else token(part) for part in mark)

    rules, replies = [r"SPACE: /[ \n]{1,4}/", "TEXT: /(?s:.*)/"], []
    if frame.content_opening is not None:
        rules.append(f"content: {spelled(frame.content_opening)} @content")
        replies.append("content")
    if frame.call_opening and not frame.call_closing:
        rules.append(f"calls: {spelled(frame.call_opening)} ({token(-1)})*")
    elif frame.call_opening:
        named = (
            f'{_text(_text(name))} /, ?"arguments": ?/ @tool{place}'
            for place, (name, _) in enumerate(frame.tools)
        )
        rules += [
            "calls: call" + " (SPACE? call)*" * (not frame.has_one_call),
            rf'call: {spelled(frame.call_opening)} SPACE? /\{{"name": ?/ tool "}}" SPACE? '
            + spelled(frame.call_closing),
            f"tool: {' | '.join(named)}",
        ]
    replies += ["calls"] * bool(frame.call_opening)
    rules.append(f"reply: {' | '.join(replies)}")
    first = '" "? ' * after_space
    if frame.thought is None:
        return "\n".join([f"start: {first}reply", *rules])
    opening, closing = frame.thought
    # A lazy rule ends at the first match, but can hold only text.
    if isinstance(closing[0], str):
        rules += [
            f"thought: words {spelled(closing[1:])}",
            f"words[lazy]: TEXT {_text(closing[0])}",
        ]
    else:
        rules.append(f"thought: TEXT {spelled(closing)}")
    thought = f"{first}({spelled(opening)} thought SPACE?)?" if opening else "thought SPACE?"
    return "\n".join([f"start: {thought} reply", *rules])


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
