"""The result for one text, conversation or question. `to_dict` gives the command's JSON."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logprobe.aliases import Floats, Ids, Integers, Json
from logprobe.errors import LogprobeError
from logprobe.results import display
from logprobe.results.tokens import Alternative, Decoded, Token, Word

_ARRAYS = ("ids", "logprobs", "top_ids", "top_logprobs")  # what `--top-k` stores


@dataclass(frozen=True, eq=False, kw_only=True)
class Measures:
    log_likelihood: float
    token_count: int
    perplexity: float
    bits_per_byte: float

    def _measures(self) -> Json:
        return {name: getattr(self, name) for name in Measures.__annotations__}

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
        entropies = [None] * self.token_count if self.entropy is None else self.entropy.tolist()
        columns = self.ids.tolist(), self.logprobs.tolist(), offsets.tolist(), entropies
        return [
            Token(pieces[id].token, id, logprob, offset, pieces[id].bytes, entropy, self._top(row))
            for row, (id, logprob, offset, entropy) in enumerate(zip(*columns, strict=True))
        ]

    def to_dict(self) -> Json:
        result = self._measures() | {"start_token": self.start_token}
        if self._decoded is not None:
            result["tokens"] = [token.to_dict() for token in self.tokens]
        if self.words is not None:
            result["words"] = [dict(vars(word)) for word in self.words]
        return result

    def to_frame(self) -> Any:
        """Returns a pandas data frame with a row for each token."""
        return data_frame([token.to_dict() for token in self.tokens])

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
        tokens = {} if self.turns[0]._decoded is None else {"tokens": self._token_rows()}
        return self._measures() | {"turns": turns} | tokens

    def to_frame(self) -> Any:
        """Returns a pandas data frame with a row for each token."""
        return data_frame(self._token_rows())

    def _arrays(self) -> Json:
        return {name: np.concatenate([getattr(t, name) for t in self.turns]) for name in _ARRAYS}

    def _token_rows(self) -> list[Json]:
        return [t.to_dict() | {"message": turn.message} for turn in self.turns for t in turn.tokens]

    def _row(self) -> Json:
        return self._measures()

    def _repr_html_(self) -> str:
        return "".join(turn._repr_html_() for turn in self.turns)


@dataclass(frozen=True)
class Choice:
    text: str
    logprob: float
    absolute_prob: float
    relative_prob: float
    tokens: list[Token] | None = field(default=None, repr=False)

    def to_dict(self) -> Json:
        result = dict(vars(self))
        if tokens := result.pop("tokens"):
            result["tokens"] = [token.to_dict() for token in tokens]
        return result


@dataclass(frozen=True)
class Answer:
    best_text: str
    best_index: int
    total_prob: float
    prompt_tail: str
    warnings: list[str]
    choices: list[Choice]
    start_token: str | None = None  # if one was named; otherwise the tokenizer decides

    @property
    def logprobs(self) -> NDArray[np.float64]:
        return np.array([choice.logprob for choice in self.choices])

    def to_dict(self) -> Json:
        result = vars(self) | {"choices": [choice.to_dict() for choice in self.choices]}
        return {name: value for name, value in result.items() if value is not None}

    def to_frame(self) -> Any:
        """Returns a pandas data frame with a row for each choice."""
        return data_frame([choice.to_dict() for choice in self.choices])

    def _row(self) -> Json:
        best = self.choices[self.best_index]
        return self.to_dict() | {"best_prob": best.relative_prob}

    def _repr_html_(self) -> str:
        header = ("choice", "relative", "absolute")
        rows = [
            (display.text_html(repr(c.text)), f"{c.relative_prob:.1%}", f"{c.absolute_prob:.3g}")
            for c in self.choices
        ]
        return display.table_html(header, rows, " ".join(self.warnings))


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


def data_frame(rows: list[Json], index: Any = None) -> Any:
    import pandas  # an optional dependency

    return pandas.DataFrame(rows, index=index)
