"""Splits generated tokens into deltas of content, reasoning and tool calls."""

import codecs
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from logprobe_workers.messages.jobs import StopRules
from logprobe_workers.messages.replies import Splitting
from logprobe_workers.text.replies.delimiters import Call, PlainPieces, Region
from logprobe_workers.text.replies.regions import Scanner
from logprobe_workers.text.replies.stopping import PlacedToken, TextStream
from logprobe_workers.text.tokens.decoding import Decoder
from logprobe_workers.text.tokens.vocabulary import Vocabulary

_MASK = "\ufdd2"  # a noncharacter
_PRECEDENCE: tuple[Region, ...] = ("content", "reasoning", "tool_call", "markup")


class Delta(NamedTuple):
    region: Region
    text: str = ""
    call: Call | None = None  # whole, from the token that completes it
    call_index: int = 0


@dataclass(frozen=True, slots=True)
class SplitToken(PlacedToken):
    """A token with its region and its deltas. Its text and offsets are those of the content."""

    region: Region
    call_index: int  # of the call that is open, or would be next
    deltas: list[Delta]


class _Pending(NamedTuple):
    data: bytes
    is_hidden: bool = False
    ends_turn: bool = False


class SplitStream:
    """A `TextStream` that also holds a token back while it may be markup."""

    def __init__(
        self, vocabulary: Vocabulary, rules: StopRules, splitting: Splitting, max_tokens: int
    ) -> None:
        self._vocabulary, self._rules, self._splitting = vocabulary, rules, splitting
        self._stream, self._scanner = TextStream(vocabulary, rules), Scanner(splitting)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
        self._tokens_left = max_tokens
        self._unplaced: deque[int] = deque()  # the ids that `_stream` holds
        self._recent = ""  # the end of what ordinary tokens have spelled
        self._prompt_bytes, self._taken = self._scanner.prompt_bytes, 0
        self._pending: deque[_Pending] = deque()
        self._decoders: dict[Region, Decoder] = {"content": Decoder(), "reasoning": Decoder()}
        self._region: Region = "markup"  # of the last byte
        self._content_bytes = self._calls = 0
        self._plain: PlainPieces | None = None  # those that need neither scanner nor stop rules

    @property
    def stopped_by(self) -> str | int | None:
        return self._stream.stopped_by

    @property
    def is_stopped(self) -> bool:
        return self._stream.is_stopped or self._scanner.has_ended

    def push(self, token: int, last: bool = False) -> list[SplitToken]:
        self._tokens_left -= 1
        is_ordinary = (
            token not in self._vocabulary.special_ids and token not in self._rules.token_ids
        )
        data = self._vocabulary.pieces[token]
        if self._plain is not None and is_ordinary and not last and self._plain[data]:
            return [self._place_plainly(data)]
        self._unplaced.append(token)
        ending = ""
        for placed in self._stream.push(token, last):
            ending = self._scan(self._unplaced.popleft(), placed.data)
        if last := last or self._stream.is_stopped:
            rest = self._utf8.decode(b"", final=True)
            self._scanner.feed(rest)
            self._scanner.finish(ending, not (self._tokens_left or self._stream.is_stopped))
        released, span = self._release(last), self._scanner.span
        is_steady = self._region == (span.region if span else "content") and not self._pending
        self._plain = self._scanner.plain_pieces if is_steady and not self._rules.strings else None
        return released

    def _place_plainly(self, data: bytes) -> SplitToken:
        """The fast path of `_place`, at a fifth of the cost: most tokens are far from markup."""
        region, byte_offset, self._recent = self._region, self._content_bytes, ""
        offset, text = self._decoders[region].push(data)
        deltas = [Delta(region, text)]
        if region == "content":
            self._content_bytes += len(data)
        else:
            offset, text = self._decoders["content"].length, ""
        return SplitToken(text, offset, byte_offset, region == "content", b"", region, 0, deltas)

    def _scan(self, token: int, data: bytes) -> str:
        """Feeds the token to the scanner, and returns its text if it ends the turn."""
        if token not in self._vocabulary.special_ids:
            self._pending.append(_Pending(data))
            text = self._utf8.decode(data)
            self._scanner.feed(text, self._masked(text))
            return ""
        spelled, ends_turn = self._vocabulary.pieces[token], token in self._rules.token_ids
        self._pending.append(_Pending(data or spelled, not data, ends_turn))
        text, self._recent = self._utf8.decode(data or spelled), ""
        self._scanner.feed(text)
        return text if ends_turn else ""

    def _masked(self, text: str) -> str:
        """Masks what must match no delimiter, such as a special token that ordinary ones spell."""
        if self._splitting.content_is_last and self._content_bytes:
            return _MASK * len(text)
        if self._splitting.spelled_tokens_count:
            return text
        spellings, whole = self._vocabulary.special_spellings, self._recent + text
        self._recent = whole[-len(spellings[0]) :] if spellings else ""
        if self._vocabulary.special_endings.isdisjoint(text):
            return text
        ends = range(len(whole) - len(text) + 1, len(whole) + 1)
        return "".join(_MASK if whole.endswith(spellings, 0, e) else whole[e - 1] for e in ends)

    def _release(self, last: bool) -> list[SplitToken]:
        scanner, released = self._scanner, []
        while self._taken < self._prompt_bytes and scanner.runs:
            self._take(self._prompt_bytes - self._taken)
        while self._pending:
            if max(self._taken, self._prompt_bytes) + len(self._pending[0].data) > scanner.placed:
                break
            token = self._pending.popleft()
            released.append(self._place(token, last and not self._pending))
        return released

    def _take(self, most: int) -> int:
        """Uses up that many bytes of the first run, or all that it has."""
        run = self._scanner.runs[0]
        size = min(most, run.size)
        run.size -= size
        self._taken += size
        if not run.size:
            self._scanner.runs.popleft()
        return size

    def _place(self, token: _Pending, last: bool) -> SplitToken:
        data, content = token.data, self._decoders["content"]
        deltas: list[Delta] = []
        main: Region = "markup"
        offset, byte_offset, call_index = None, self._content_bytes, self._calls
        while data:
            run = self._scanner.runs[0]
            size = self._take(len(data))
            part, data, region = data[:size], data[size:], run.region
            if token.is_hidden and region != "tool_call":
                region = region if run.is_verbatim and not token.ends_turn else "markup"
            if region != self._region:
                deltas += self._leave_region()
                self._region = region
            if _PRECEDENCE.index(region) < _PRECEDENCE.index(main):
                main, call_index = region, self._calls
            if region in self._decoders:
                start, text = self._decoders[region].push(part)
                deltas.append(Delta(region, text))
                if region == "content":
                    offset = start if offset is None else offset
                    self._content_bytes += size
            for call in () if run.size else run.calls:
                deltas.append(Delta("tool_call", "", call, self._calls))
                self._calls += 1
        if last:
            deltas += self._leave_region()
        text = "".join([delta.text for delta in deltas if delta.region == "content"])
        offset = content.length if offset is None else offset
        shown = main == "content"
        return SplitToken(text, offset, byte_offset, shown, b"", main, call_index, deltas)

    def _leave_region(self) -> list[Delta]:
        """Flushes the region's incomplete character, if it has one."""
        decoder = self._decoders.get(self._region)
        return [Delta(self._region, decoder.finish())] if decoder and decoder.unfinished else []
