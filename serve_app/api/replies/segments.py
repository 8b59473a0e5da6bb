"""Groups the tokens of a split reply into segments of reasoning, content and calls."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from logprobe_workers.messages.reports import Scores
from logprobe_workers.text.replies.splitting import Delta, SplitToken
from logprobe_workers.text.replies.stopping import PlacedToken
from serve_app.api.replies.entries import Entry, EntryWriter, ViewKeys
from serve_app.api.replies.lazy_json import LazyList


class Tokens(NamedTuple):
    scores: Scores
    placed: list[PlacedToken]

    def shown(self) -> "Tokens":
        """Returns the tokens that hold a byte of the content."""
        shown = [token.shown for token in self.placed]
        if all(shown):
            return self
        return Tokens(self.scores.rows(np.array(shown)), [t for t in self.placed if t.shown])

    def entries(self, writer: EntryWriter) -> LazyList[Entry]:
        placed = self.placed
        offsets = [token.text_offset for token in placed], [token.byte_offset for token in placed]
        labels = list(map(_label, placed)) if writer.has_details else []
        return LazyList(writer.entries(self.scores, *offsets, labels))


class Segment(NamedTuple):
    delta: Delta  # with the text of all its tokens
    tokens: Tokens


@dataclass
class _Growing:
    first: Delta
    start: int | None = None  # the first token that belongs to it
    texts: list[str] = field(default_factory=list)


def segments(tokens: Tokens) -> list[Segment]:
    """Returns the segments in order. Every token is in one: that of its first content, or else the
    last that it adds to, or the one before it."""
    found: list[_Growing] = []
    for place, token in enumerate(tokens.placed):
        assert isinstance(token, SplitToken)
        home = None
        for delta in token.deltas:
            if not found or delta.call or delta.region != found[-1].first.region:
                found.append(_Growing(delta))
            found[-1].texts.append(delta.text)
            if home is None or home.first.region != "content":
                home = found[-1]
        if home is not None and home.start is None:
            home.start = place
    if not found:
        return [Segment(Delta("markup"), tokens)]
    if len(found) == 1:
        return [Segment(found[0].first._replace(text="".join(found[0].texts)), tokens)]
    starts = [len(tokens.placed)]
    for segment in reversed(found[1:]):
        starts.append(starts[-1] if segment.start is None else segment.start)
    rows = [slice(*pair) for pair in pairwise([0, *reversed(starts)])]
    return [
        Segment(
            segment.first._replace(text="".join(segment.texts)),
            Tokens(tokens.scores.rows(at), tokens.placed[at]),
        )
        for segment, at in zip(found, rows, strict=True)
    ]


def _label(token: PlacedToken) -> ViewKeys:
    if not isinstance(token, SplitToken):
        return {}
    if token.region == "tool_call":
        return {"region": token.region, "tool_call_index": token.call_index}
    return {"region": token.region}
