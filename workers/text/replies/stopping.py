"""Detokenises generated tokens incrementally, and applies stop strings and stop tokens.

The engine and the ingress each feed the same tokens to a `TextStream`, one at a time, so they
agree on where a generation stops, and the result cannot depend on how tokens were batched.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace

from logprobe_workers.messages.jobs import StopRules
from logprobe_workers.text.tokens.decoding import Decoder
from logprobe_workers.text.tokens.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class PlacedToken:
    text: str  # the characters that this token completes
    text_offset: int
    byte_offset: int
    shown: bool  # whether any of its bytes are part of the final text
    data: bytes  # those bytes


def with_hidden_stops(rules: StopRules, vocabulary: Vocabulary) -> StopRules:
    """Notes the stop strings that spell a special token: they match even if it is skipped."""
    pairs = []
    for string in rules.strings if rules.skip_special_tokens else ():
        part = string
        for spelling in vocabulary.special_spellings:
            part = part.replace(spelling, "")
        pairs += [(string, part)] * (part != string)
    return replace(rules, partly_hidden=tuple(pairs)) if pairs else rules


class TextStream:
    """Holds a token back while its text could still turn out to begin a stop string."""

    def __init__(self, vocabulary: Vocabulary, rules: StopRules) -> None:
        self._vocabulary = vocabulary
        self._rules = rules
        self._decoder = Decoder()
        self._count = 0
        self._drops_space = rules.drops_first_space
        self._spelled = ""  # the text's end, with its hidden tokens
        self._byte_length = 0
        self._held: list[tuple[PlacedToken, int]] = []  # with the offset past its last character
        self.stopped_by: str | int | None = None

    @property
    def is_stopped(self) -> bool:
        return self.stopped_by is not None

    def push(self, token: int, last: bool = False) -> list[PlacedToken]:
        """Takes the next token, and returns those whose place in the text is now certain."""
        self._count += 1
        if token in self._rules.token_ids:
            self.stopped_by = token
        last = last or self.stopped_by is not None
        piece = self._visible_piece(token)
        shown = bool(piece)
        if self._drops_space and shown:
            piece, self._drops_space = piece.removeprefix(b" "), False
        offset, text = self._decoder.push(piece)
        new_length = len(text)
        if last:
            text += self._decoder.finish()
            offset = offset if piece else self._decoder.length
        placed = PlacedToken(text, offset, self._byte_length, shown, piece)
        self._byte_length += len(piece)
        if not self._rules.strings:
            return [placed]

        earlier = "".join(held.text for held, _ in self._held)
        self._held.append((placed, self._decoder.length + bool(self._decoder.unfinished)))
        start = self._decoder.length - len(earlier) - len(text)
        if self._rules.partly_hidden:
            new = text if shown else self._vocabulary.pieces[token].decode(errors="replace")
            longest = max(len(string) for string, _ in self._rules.partly_hidden)
            self._spelled = self._spelled[-longest:] + new
        if self.stopped_by is None and self._count >= self._rules.min_tokens:
            cut = self._find_stop(earlier + text[:new_length], len(earlier))
            if cut is None and self._rules.partly_hidden:
                cut = self._find_hidden_stop(len(earlier + text), len(new))
            if cut is not None:
                return self._cut(start, earlier + text, cut)
        partial = None if last else self._partial_stop(earlier + text)
        count = sum(partial is None or end <= start + partial for _, end in self._held)
        released, self._held = self._held[:count], self._held[count:]
        return [held for held, _ in released]

    def _visible_piece(self, token: int) -> bytes:
        if self._rules.skip_special_tokens and token in self._vocabulary.special_ids:
            return b""
        if token in self._rules.token_ids and not self._rules.include_in_output:
            return b""
        return self._vocabulary.pieces[token]

    def _find_stop(self, text: str, new_from: int) -> int | None:
        """Returns where to cut `text`, if a stop string ends in its new part."""
        matches = [
            (found, len(string), string)
            for string in self._rules.strings
            if (found := text.find(string, max(0, new_from - len(string) + 1))) >= 0
        ]
        if not matches:
            return None
        found, length, self.stopped_by = min(matches)
        return found + length if self._rules.include_in_output else found

    def _find_hidden_stop(self, held_length: int, new_length: int) -> int | None:
        """Returns where to cut the held text, if a stop string that spells a hidden token ends."""
        old_length = len(self._spelled) - new_length
        for string, part in self._rules.partly_hidden:
            if (found := self._spelled.find(string, max(0, old_length - len(string) + 1))) >= 0:
                self.stopped_by = string
                end = held_length - (len(self._spelled) - found - len(string))
                return max(0, end if self._rules.include_in_output else end - len(part))
        return None

    def _partial_stop(self, text: str) -> int | None:
        """The first offset in `text` from which a stop string may still be completed."""
        tail = text.encode() + self._decoder.unfinished
        stops = self._rules.sorted_bytes
        # Only held text is searched, and each place in it fails at most once before it is released.
        for at in range(len(tail)):
            following = bisect_right(stops, rest := tail[at:])
            if following < len(stops) and stops[following].startswith(rest):
                return len(tail[:at].decode())
        return None

    def _cut(self, start: int, text: str, length: int) -> list[PlacedToken]:
        """Releases all held tokens, cutting their `text` (from offset `start`) to `length`."""
        end, kept, first = start + length, text[:length], self._held[0][0]
        data = b"".join(held.data for held, _ in self._held).removesuffix(self._decoder.unfinished)
        # Found by decoding, since U+FFFD stands for any number of invalid bytes.
        cuts = range(len(data), 0, -1)
        kept_size = next((n for n in cuts if data[n:].decode(errors="replace") == text[length:]), 0)
        byte_end = first.byte_offset + kept_size
        released = []
        for held, _ in self._held:
            text, kept = kept[: len(held.text)], kept[len(held.text) :]
            inside = held.text_offset < end
            released.append(
                replace(
                    held,
                    text=text,
                    text_offset=min(held.text_offset, end),
                    byte_offset=min(held.byte_offset, byte_end),
                    shown=held.shown and inside,
                    data=held.data[: max(0, byte_end - held.byte_offset)],
                )
            )
        self._held = []
        return released
