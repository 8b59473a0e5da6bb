"""The result for one question. `to_dict` gives the command's JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from logprobe.aliases import Json
from logprobe.results import display
from logprobe.results.frames import Result, RowKind
from logprobe.results.tokens import Token


@dataclass(frozen=True)
class Wording:
    text: str
    logprob: float
    tokens: list[Token] | None = field(default=None, repr=False)

    def to_dict(self) -> Json:
        return _with_lists(self, "tokens")


@dataclass(frozen=True)
class Choice:
    text: str  # for a label with wordings, its name
    logprob: float
    absolute_prob: float
    relative_prob: float
    tokens: list[Token] | None = field(default=None, repr=False)
    wordings: list[Wording] | None = field(default=None, repr=False)

    def to_dict(self) -> Json:
        return _with_lists(self, "tokens", "wordings")


@dataclass(frozen=True)
class Answer(Result):
    label: str  # the best choice's name
    confidence: float  # and its share
    total_prob: float
    probs: dict[str, float]  # each label's share, by its name
    expected: float | None
    best_text: str
    best_index: int
    prompt_tail: str
    warnings: list[str]
    choices: list[Choice]
    start_token: str | None = None  # if one was named; otherwise the tokenizer decides
    _columns: tuple[str, ...] = field(default=(), repr=False)  # for `probs`, if they get any

    @property
    def logprobs(self) -> NDArray[np.float64]:
        return np.array([choice.logprob for choice in self.choices])

    def to_dict(self) -> Json:
        result = {
            "label": self.label,
            "confidence": self.confidence,
            "total_prob": self.total_prob,
            **dict(zip(self._columns, self.probs.values(), strict=False)),
            "expected": self.expected,
            "best_text": self.best_text,
            "best_index": self.best_index,
            "prompt_tail": self.prompt_tail,
            "warnings": self.warnings,
            "choices": self._choice_rows(),
            "start_token": self.start_token,
        }
        return {name: value for name, value in result.items() if value is not None}

    def _choice_rows(self) -> list[Json]:
        return [choice.to_dict() for choice in self.choices]

    def _parts(self) -> Mapping[RowKind | None, Callable[[], list[Json]]]:
        return {None: self._choice_rows, "choices": self._choice_rows}

    def _row(self) -> Json:
        return self.to_dict() | {"best_prob": self.confidence}

    def _repr_html_(self) -> str:
        header = ("choice", "relative", "absolute")
        rows = [
            (display.text_html(repr(c.text)), f"{c.relative_prob:.1%}", f"{c.absolute_prob:.3g}")
            for c in self.choices
        ]
        return display.table_html(header, rows, " ".join(self.warnings))


def _with_lists(part: Wording | Choice, *names: str) -> Json:
    """Returns the part's JSON, which has each of the named lists only if it holds something."""
    result = dict(vars(part))
    for name in names:
        if inner := result.pop(name):
            result[name] = [own.to_dict() for own in inner]
    return result
