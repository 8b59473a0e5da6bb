"""Turns the logprobs of a question's wordings into its labels' shares."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from logprobe.aliases import Json
from logprobe.scoring.choice_sets import ChoiceSet
from logprobe.scoring.columns import RULED_OUT

LengthNormalization = Literal["none", "token", "byte"]


@dataclass(frozen=True)
class Weights:
    """What a question's wordings and labels have, in log space."""

    wordings: dict[str, float]
    labels: dict[str, float]  # the sums of their wordings
    normalized: dict[str, float]  # the same, with each wording's logprob divided by its length

    @classmethod
    def of(
        cls, choices: ChoiceSet, scored: list[Json], unit: LengthNormalization, has_eos: bool
    ) -> "Weights":
        """`scored` are the server's results for the distinct wordings."""
        logprobs = _exclusive(scored) if choices.is_exclusive else [s["logprob"] for s in scored]
        wordings = dict(zip(choices.distinct, logprobs, strict=True))
        labels = _by_label(choices, wordings)
        if unit == "none":
            return cls(wordings, labels, labels)
        divided = {
            text: logprob / _length(own["tokens"], unit, has_eos)
            for (text, logprob), own in zip(wordings.items(), scored, strict=True)
        }
        return cls(wordings, labels, _by_label(choices, divided))

    def shares(self, content_free: "Weights | None") -> dict[str, float]:
        """Returns each label's share, after dividing by its share for a content-free input (Zhao
        et al. 2021). That is done in log space, where neither underflows."""
        values = self.normalized
        if content_free is not None:
            values = {name: own - content_free.normalized[name] for name, own in values.items()}
        best = max(values.values())
        weights = {name: math.exp(own - best) for name, own in values.items()}
        total = math.fsum(weights.values())
        return {name: weight / total for name, weight in weights.items()}


def _by_label(choices: ChoiceSet, logprobs: dict[str, float]) -> dict[str, float]:
    return {
        name: logprobs[own[0]] if len(own) == 1 else _log_sum(logprobs[text] for text in own)
        for name, own in choices.labels.items()
    }


def _log_sum(logprobs: Iterable[float]) -> float:
    best = max(values := list(logprobs))
    return best + math.log(math.fsum(math.exp(value - best) for value in values))


def _length(tokens: list[Json], unit: LengthNormalization, has_eos: bool) -> int:
    if unit == "token":
        return len(tokens)
    return max(1, sum(len(token["bytes"]) for token in tokens[: len(tokens) - has_eos]))


def _exclusive(scored: list[Json]) -> list[float]:
    """Returns each wording's logprob without the replies that go on to a longer wording.

    Only tokens overlap, not texts: " 1" includes " 10" if that is " 1" and "0", and not if it is a
    token of its own."""
    spelled = [[token["bytes"] for token in own["tokens"]] for own in scored]
    going_on: defaultdict[int, float] = defaultdict(float)  # the chance, once a wording is written
    prefixes: list[int] = []  # of the wording at hand, the longest last
    for index in sorted(range(len(scored)), key=spelled.__getitem__):
        while prefixes and spelled[index][: len(spelled[prefixes[-1]])] != spelled[prefixes[-1]]:
            prefixes.pop()
        if prefixes:
            rest = scored[index]["tokens"][len(spelled[prefixes[-1]]) :]
            going_on[prefixes[-1]] += math.exp(sum(token["logprob"] for token in rest))
        prefixes.append(index)
    return [
        own["logprob"] + math.log1p(-going_on[index]) if going_on[index] < 1 else RULED_OUT
        for index, own in enumerate(scored)
    ]
