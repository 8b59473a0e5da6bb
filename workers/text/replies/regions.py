"""Assigns each byte of a reply to content, reasoning, a tool call or markup, as early as it can.

transformers' streaming parser gives no offsets, and keeps the whole reply. So its patterns are
searched here, in only the text that could still be part of a delimiter.
"""

import json
import re
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from logprobe_workers.messages.replies import ParserState, Splitting
from logprobe_workers.text.replies.delimiters import (
    SPACE,
    Call,
    Delimiter,
    PlainPieces,
    Region,
    Span,
    compile_template,
    with_plain_types,
)

_CONTEXT = 64  # characters that a pattern can look behind
_SLICE = 256  # each delimiter costs a search of all the text that is in hand
# A raw line break is no part of a JSON string, so one stray quote hides no later delimiter.
_OUTSIDE_STRINGS = re.compile(r'(?:[^"]++|"(?:\\.|[^"\\\n])*+["\n])*+', re.DOTALL)


@dataclass(slots=True)
class Run:
    region: Region
    size: int  # in bytes
    is_verbatim: bool = False  # a call that did not parse: its special tokens show too
    calls: tuple[Call, ...] = ()  # those that its last byte completes


@dataclass
class _OpenCall:
    opening: str
    name: tuple[int, int]  # where the opening spells it
    body: list[str]
    checked: int = 0  # parts of the body after which `in_string` holds
    in_string: bool = False

    def ends_in_a_string(self) -> bool:
        text = '"' * self.in_string + "".join(self.body[self.checked :])
        self.checked, self.in_string = len(self.body), not _OUTSIDE_STRINGS.fullmatch(text)
        return self.in_string


class Scanner:
    """Turns a reply's text into `runs`. Invalid bytes come as lone surrogates, to keep sizes."""

    def __init__(self, splitting: Splitting) -> None:
        self._splitting, self._format = splitting, compile_template(splitting.template)
        self._text = ""  # not yet assigned to a region
        self._searched = ""  # the same as delimiters see it, after some context
        self._call: _OpenCall | None = None
        self._space = 0  # bytes of white space, which a delimiter may yet claim
        self._searched_again_at = 0  # the length of `_text`
        self._has_moved, self._ending = True, ""
        state = splitting.initial_state
        self._follows_delimiter, self._has_thought = state.follows_delimiter, state.has_thought
        self.span = None if state.span is None else self._format.outside[state.span].opens
        self.runs: deque[Run] = deque()
        self.placed = 0  # bytes in all runs so far
        self.has_ended = False
        self.prompt_bytes = _byte_size(state.text)
        self.feed(state.text)

    @property
    def state(self) -> ParserState:
        """The state from which another scanner continues as this one would."""
        span, text = self.span, self._text
        if self._call is not None:
            span, text = None, "".join([self._call.opening, *self._call.body, text])
        index = span and [delimiter.opens for delimiter in self._format.outside].index(span)
        return ParserState(index, text, self._follows_delimiter, self._has_thought)

    @property
    def plain_pieces(self) -> PlainPieces | None:
        """The pieces that would only lengthen the last run; None while any text is undecided."""
        if self._text or self._call or self._space or self._follows_delimiter or self.has_ended:
            return None
        return self._format.plain_pieces(self.span)

    def feed(self, text: str, masked: str | None = None) -> None:
        """Scans more text. In `masked`, what must not match a delimiter has been replaced."""
        for start in range(0, len(text), _SLICE):
            self._text += text[start : start + _SLICE]
            self._searched += (masked or text)[start : start + _SLICE]
            if len(self._text) >= self._searched_again_at:
                self._scan(is_final=False)
                # A pattern that looks far ahead can hold any length of text.
                self._searched_again_at = 2 * len(self._text) * (len(self._text) > _SLICE)

    def finish(self, ending: str, is_cut: bool) -> None:
        """Scans the rest. `ending` is the text, already fed, of the token that ended the turn."""
        self._ending = ending
        self._scan(is_final=True)
        if self.span is not None and self._call is not None:
            self._end_call("", is_whole=self.span.closing is None and not is_cut)
        self._add(self.span.region if self.span else "content", self._space)

    def _scan(self, is_final: bool) -> None:
        while not self.has_ended:
            start = len(self._searched) - len(self._text)
            match, delimiter, held = self._search(start, is_final)
            self._take_text(self._cut((match.start() if match else held) - start))
            if match is None or delimiter is None:
                return
            if match[0] and self.span and self.span.is_json and self._is_quoted():
                self._take_text(self._cut(1))
            else:
                self._take_delimiter(self._cut(len(match[0])), delimiter.opens, match)
        self._add("markup", _byte_size(self._cut(len(self._text))))

    def _search(self, start: int, is_final: bool) -> tuple[Any, Delimiter | None, int]:
        """Finds the first delimiter that is certain, and the offset from which one may yet come."""
        text, best, found = self._searched, None, None
        held = len(text)
        for delimiter in self._format.expected(self.span):
            match = delimiter.pattern.search(text, start, partial=not is_final)
            if match is None:
                continue
            if match.partial or (not is_final and self._may_grow(delimiter, match)):
                held = min(held, match.start())
            elif not match[0] and self.span is None and not (delimiter.opens and self._has_moved):
                continue  # an empty match would be found again for ever
            elif best is None or (match.start(), -match.end()) < (best.start(), -best.end()):
                best, found = match, delimiter
        if best is not None and not is_final and best.start() >= held:
            best = None
        return best, found, held

    def _may_grow(self, delimiter: Delimiter, match: Any) -> bool:
        if self._call is not None and self._splitting.ends_with_a_call and match[0]:
            return False
        if match.end() == len(self._searched):
            return delimiter.may_grow
        # `$` also matches before a last line break.
        return delimiter.may_grow and not delimiter.pattern.match(
            self._searched + "\0", match.start()
        )

    def _is_quoted(self) -> bool:
        return self._call is not None and self._call.ends_in_a_string()

    def _cut(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        self._searched = self._searched[-_CONTEXT - len(self._text) :]
        self._has_moved |= length > 0
        return taken

    def _take_text(self, text: str, is_verbatim: bool = False) -> None:
        if self._call is not None:
            self._call.body.append(text)
            return
        if self._follows_delimiter:
            whole, text = text, text.lstrip(SPACE)
            self._add("markup", _byte_size(whole) - _byte_size(text))
        if words := text.rstrip(SPACE) if self._format.outside else text:
            region = self.span.region if self.span else "content"
            self._add(region, self._space + _byte_size(words), is_verbatim)
            self._space, self._follows_delimiter = 0, False
        self._space += _byte_size(text[len(words) :])

    def _take_delimiter(self, text: str, opens: Span | None, match: Any) -> None:
        if self._call is not None:
            self._end_call(text, is_whole=True)
        elif opens is not None and opens.region == "tool_call":
            name = match.span("name") if match.groupdict().get("name") else (match.start(),) * 2
            self._call = _OpenCall(text, (name[0] - match.start(), name[1] - match.start()), [])
        else:
            self._add("markup", self._space + _byte_size(text))
            self._space, self._follows_delimiter = 0, True
            self._has_thought |= self.span is not None and self.span.region == "reasoning"
        self._has_moved &= bool(text) or opens is None
        self.span = opens

    def _end_call(self, closing: str, is_whole: bool) -> None:
        assert self._call is not None
        call, self._call, self.span = self._call, None, None
        body = "".join(call.body)
        ending = self._ending if not closing and body.endswith(self._ending) else ""
        body, calls = body.removesuffix(ending), []
        if is_whole and self._splitting.takes_calls:
            text = _valid(call.opening + body + closing)
            calls = self._format.calls(text, _valid(body), self._tools)
        if not calls:
            self._take_text(call.opening + body + closing + ending, is_verbatim=True)
            return
        (start, end), inner = call.name, body.strip(SPACE)
        before = body[: len(body) - len(body.lstrip(SPACE))]
        after = body[len(before) + len(inner) :]
        self._add("markup", self._space + _byte_size(call.opening[:start]))
        self._add("tool_call", _byte_size(call.opening[start:end]))
        self._add("markup", _byte_size(call.opening[end:] + before))
        self._add("tool_call", _byte_size(inner))
        self._add("markup", _byte_size(after + closing.rstrip(SPACE)))
        if self.placed > self.prompt_bytes:
            self.has_ended = self._splitting.ends_with_a_call
            self.runs[-1].calls = tuple(calls[:1] if self.has_ended else calls)
        self._add("markup", _byte_size(closing[len(closing.rstrip(SPACE)) :] + ending))
        self._space, self._follows_delimiter = 0, True

    @cached_property
    def _tools(self) -> list[Any]:
        return list(map(with_plain_types, json.loads(self._splitting.tools)))

    def _add(self, region: Region, size: int, is_verbatim: bool = False) -> None:
        if size:
            self.runs.append(Run(region, size, is_verbatim))
            self.placed += size


def state_after(prompt: str, template: str) -> ParserState:
    scanner = Scanner(Splitting(template))
    scanner.feed(compile_template(template).template.truncate_past_last_anchor(prompt))
    return scanner.state


def _byte_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogateescape"))


def _valid(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="replace")
