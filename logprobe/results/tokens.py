"""The tokens and words of a result."""

import builtins
from dataclasses import dataclass
from typing import NamedTuple

from logprobe.aliases import Ids, Json


class Piece(NamedTuple):
    token: str
    bytes: bytes


@dataclass(frozen=True)
class Alternative:
    token: str
    id: int
    logprob: float


@dataclass(frozen=True)
class Token:
    token: str
    id: int
    logprob: float
    text_offset: int
    bytes: builtins.bytes
    entropy: float | None = None
    top_logprobs: list[Alternative] | None = None
    variance: float | None = None
    rank: int | None = None

    def to_dict(self) -> Json:
        best = [dict(vars(alternative)) for alternative in self.top_logprobs or ()] or None
        values = vars(self) | {"bytes": list(self.bytes), "top_logprobs": best}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Word:
    text: str
    offset: int  # in code points
    token_count: int
    logprob: float | None  # None if one of its tokens was not scored
    corrected_logprob: float | None


class Decoded(NamedTuple):
    text_offsets: Ids
    pieces: dict[int, Piece]
