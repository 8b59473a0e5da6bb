"""The summary of a run."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, fields
from itertools import accumulate

import orjson

from logprobe.aliases import Json
from logprobe.results.display import describe_start
from logprobe.results.scores import perplexity

_MAX_WARNINGS = 5


def token_count(result: Json) -> int:
    return sum(part.get("token_count", 0) for part in _sums(result))


def error_line(input_name: str, result: Json) -> str:
    return f"{input_name}, line {result['line']}: {result['error']}"


def _sums(result: Json) -> list[Json]:
    return [result["chosen"], result["rejected"]] if "chosen" in result else [result]


@dataclass
class Totals:
    start_token: str | None = None
    rows: int = 0
    bad_rows: int = 0
    tokens: int = 0
    log_likelihood: float = 0
    sized_log_likelihood: float = 0  # of the rows whose `size` is known
    size: int = 0  # in bytes
    labelled: int = 0
    correct: int = 0
    valued: int = 0
    expected: float = 0  # the sum over the `valued` rows
    guarded: int = 0  # cells
    # To three digits, so that memory does not grow with the rows.
    total_probs: Counter[float] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    groups: dict[str, "Totals"] = field(default_factory=dict)

    def add(self, result: Json, group: str | None) -> None:
        self._count(result)
        if group is not None:
            self._group(group)._count(result)
        if "total_prob" in result:
            self.total_probs[float(f"{result['total_prob']:.3g}")] += 1
            self.warnings.update(result["warnings"])

    def merge(self, other: "Totals") -> None:
        for name in (own.name for own in fields(self) if own.name not in ("start_token", "groups")):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name, group in other.groups.items():
            self._group(name).merge(group)

    def dump(self) -> bytes:
        return orjson.dumps(self._stored())

    @classmethod
    def parse(cls, data: bytes) -> "Totals":
        return cls._restored(orjson.loads(data))

    def lines(self) -> list[str]:
        lines = [
            f"Warning for {count} of {self.rows} rows: {warning}"
            for warning, count in self.warnings.most_common(_MAX_WARNINGS)
        ]
        if (others := len(self.warnings) - _MAX_WARNINGS) > 0:
            lines.append(f"The rows have {others} more kinds of warning.")
        if self.guarded:
            lines.append(
                f"Guarded {self.guarded} {'cell' if self.guarded == 1 else 'cells'} with a ' in "
                "front, against a spreadsheet's formulas. For R or pandas, give --no-formula-guard."
            )
        if self.total_probs:
            lines.append(f"The choices' total probability has a median of {self._median():.3g}.")
        lines += (f"{name}: {self.groups[name]._outcome()}" for name in sorted(self.groups))
        return [*lines, self._outcome()]

    def _group(self, name: str) -> "Totals":
        if name not in self.groups:
            self.groups[name] = Totals()
        return self.groups[name]

    def _count(self, result: Json) -> None:
        self.rows += 1
        self.bad_rows += "error" in result
        self.tokens += token_count(result)
        self.log_likelihood += sum(part.get("log_likelihood", 0) for part in _sums(result))
        if (bits := result.get("bits_per_byte") or 0) > 0:  # which NaN is not
            self.sized_log_likelihood += result["log_likelihood"]
            self.size += round(-result["log_likelihood"] / math.log(2) / bits)
        self.labelled += result.get("correct") is not None
        self.correct += bool(result.get("correct"))
        self.valued += "expected" in result
        self.expected += result.get("expected", 0)

    def _stored(self) -> Json:
        groups = {name: group._stored() for name, group in self.groups.items()}
        return vars(self) | {"total_probs": list(self.total_probs.items()), "groups": groups}

    @classmethod
    def _restored(cls, stored: Json) -> "Totals":
        counters: Json = {name: Counter(dict(stored[name])) for name in ("total_probs", "warnings")}
        stored["groups"] = {
            name: cls._restored(own) for name, own in stored.get("groups", {}).items()
        }
        return cls(**stored | counters)

    def _outcome(self) -> str:
        text = f"Scored {self.rows - self.bad_rows} of {self.rows} rows"
        if self.tokens:
            overall = perplexity(self.log_likelihood, self.tokens)
            text += f": {self.tokens} tokens, perplexity {overall:.2f}"
            if self.size:
                text += (
                    f", {-self.sized_log_likelihood / math.log(2) / self.size:.4f} bits per byte"
                )
            text += "" if self.start_token is None else f", {describe_start(self.start_token)}"
        if self.labelled:
            accuracy = self.correct / self.labelled
            is_partial = self.labelled < self.rows - self.bad_rows
            among = f" of {self.labelled} with a label" if is_partial else ""
            text += f": {self.correct} correct{among}, accuracy {accuracy:.4f}"
            if self.labelled > 1:
                error = math.sqrt(accuracy * (1 - accuracy) / (self.labelled - 1))
                text += f", standard error {error:.4f}"
        if self.valued:
            mean = self.expected / self.valued
            text += f"{',' if self.labelled else ':'} mean expected value {mean:.4f}"
        return f"{text}."

    def _median(self) -> float:
        values = sorted(self.total_probs)
        ranks = list(accumulate(self.total_probs[value] for value in values))
        middle = (ranks[-1] + 1) // 2, ranks[-1] // 2 + 1
        return sum(values[bisect_left(ranks, rank)] for rank in middle) / 2
