"""The result for one text or conversation. `to_dict` gives the command's JSON."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from logprobe.aliases import Floats, Ids, Integers, Json
from logprobe.errors import LogprobeError
from logprobe.results import display
from logprobe.results.frames import Result, RowKind
from logprobe.results.rows import token_rows, word_rows
from logprobe.results.tokens import Alternative, Decoded, Token, Word

_ARRAYS = ("ids", "logprobs", "top_ids", "top_logprobs")  # what `--top-k` stores


@dataclass(frozen=True, eq=False, kw_only=True)
class Measures(Result):
    log_likelihood: float
    token_count: int
    perplexity: float
    bits_per_byte: float
    min_k: float | None = field(default=None, repr=False)
    min_k_plus_plus: float | None = field(default=None, repr=False)

    def _measures(self) -> Json:
        values = ((name, getattr(self, name)) for name in Measures.__annotations__)
        return {name: value for name, value in values if value is not None}

    @abstractmethod
    def _token_entries(self) -> list[Json]: ...

    def _parts(self) -> Mapping[RowKind | None, Callable[[], list[Json]]]:
        entries = self._token_entries
        return {None: entries, "tokens": lambda: token_rows({"tokens": entries()})}

    def _summary(self) -> str:
        return (
            f"perplexity {self.perplexity:.2f}, log-likelihood {self.log_likelihood:.2f}, "
            f"{self.token_count} tokens, {self.bits_per_byte:.3f} bits per byte"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Score(Measures):
    """The result for one text. Its arrays have a row for each scored token."""

    text: str
    start_token: str | None = None  # after which the text was scored
    ids: Integers = field(repr=False)
    logprobs: Floats = field(repr=False)
    entropy: Floats | None = field(default=None, repr=False)
    variance: Floats | None = field(default=None, repr=False)
    rank: Integers | None = field(default=None, repr=False)
    top_ids: Integers | None = field(default=None, repr=False)
    top_logprobs: Floats | None = field(default=None, repr=False)
    words: list[Word] | None = field(default=None, repr=False)
    _decoded: Decoded | None = field(default=None, repr=False)

    @property
    def text_offsets(self) -> Ids:
        return self._require_decoded().text_offsets

    @cached_property
    def tokens(self) -> list[Token]:
        offsets, pieces = self._require_decoded()
        views = (
            [None] * self.token_count if view is None else view.tolist()
            for view in (self.entropy, self.variance, self.rank)
        )
        rows = zip(self.ids.tolist(), self.logprobs.tolist(), offsets.tolist(), *views, strict=True)
        tokens = []
        for row, (id, logprob, offset, entropy, variance, rank) in enumerate(rows):
            (name, data), top = pieces[id], self._top(row)
            tokens.append(Token(name, id, logprob, offset, data, entropy, top, variance, rank))
        return tokens

    def to_dict(self) -> Json:
        result = self._measures() | {"start_token": self.start_token}
        if self._decoded is not None:
            result["tokens"] = self._token_entries()
        if self.words is not None:
            result["words"] = self._word_entries()
        return result

    def _token_entries(self) -> list[Json]:
        return [token.to_dict() for token in self.tokens]

    def _word_entries(self) -> list[Json]:
        if self.words is None:
            raise LogprobeError("This result has no words; score its text with words=True.")
        return [dict(vars(word)) for word in self.words]

    def _parts(self) -> Mapping[RowKind | None, Callable[[], list[Json]]]:
        return {**super()._parts(), "words": lambda: word_rows({"words": self._word_entries()})}

    def _arrays(self) -> Json:
        return {name: getattr(self, name) for name in _ARRAYS}

    def _require_decoded(self) -> Decoded:
        if self._decoded is None:
            raise LogprobeError("This result was made with tokens=False.")
        return self._decoded

    def _top(self, row: int) -> list[Alternative] | None:
        if self.top_ids is None or self.top_logprobs is None:
            return None
        pieces = self._require_decoded().pieces
        pairs = zip(self.top_ids[row].tolist(), self.top_logprobs[row].tolist(), strict=True)
        return [Alternative(pieces[id].token, id, logprob) for id, logprob in pairs]

    def _row(self) -> Json:
        return {"text": self.text} | self._measures() | {"start_token": self.start_token}

    def _repr_html_(self) -> str:
        if self._decoded is None:
            return display.block_html(display.text_html(self.text), self._summary())
        return display.block_html(display.tokens_html(self.tokens), self._summary())

    def _summary(self) -> str:
        return f"{super()._summary()}, {display.describe_start(self.start_token)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Turn(Score):
    message: int  # its index in the conversation

    def _summary(self) -> str:
        return Measures._summary(self)


@dataclass(frozen=True, eq=False, kw_only=True)
class ChatScore(Measures):
    """The result for one conversation, with the measures of all its turns together."""

    turns: list[Turn] = field(repr=False)

    @property
    def logprobs(self) -> Floats:
        return np.concatenate([turn.logprobs for turn in self.turns])

    @property
    def tokens(self) -> list[Token]:
        return [token for turn in self.turns for token in turn.tokens]

    def to_dict(self) -> Json:
        turns = [{"message": turn.message} | turn._measures() for turn in self.turns]
        tokens = {} if self.turns[0]._decoded is None else {"tokens": self._token_entries()}
        return self._measures() | {"turns": turns} | tokens

    def _arrays(self) -> Json:
        return {name: np.concatenate([getattr(t, name) for t in self.turns]) for name in _ARRAYS}

    def _token_entries(self) -> list[Json]:
        return [t.to_dict() | {"message": turn.message} for turn in self.turns for t in turn.tokens]

    def _row(self) -> Json:
        return self._measures()

    def _repr_html_(self) -> str:
        return "".join(turn._repr_html_() for turn in self.turns)


def measures(logprobs: Floats, size: int) -> Json:
    """Returns the fields of `Measures` for a scored text of `size` bytes."""
    total = math.fsum(logprobs.tolist())
    return {
        "log_likelihood": total,
        "token_count": len(logprobs),
        "perplexity": perplexity(total, len(logprobs)),
        "bits_per_byte": -total / math.log(2) / size if size else math.nan,
    }


def perplexity(log_likelihood: float, tokens: int) -> float:
    try:
        return math.exp(-log_likelihood / tokens) if tokens else math.nan
    except OverflowError:
        return math.inf
