"""The summary of a run."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

from logprobe.aliases import Json
from logprobe.results.display import describe_start
from logprobe.results.scores import perplexity

_MAX_WARNINGS = 5


@dataclass
class Totals:
    start_token: str | None = None
    rows: int = 0
    bad_rows: int = 0
    tokens: int = 0
    log_likelihood: float = 0
    labelled: int = 0
    correct: int = 0
    # To three digits, so that memory does not grow with the rows.
    total_probs: Counter[float] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)

    def add(self, result: Json) -> None:
        self.rows += 1
        self.bad_rows += "error" in result
        self.tokens += result.get("token_count", 0)
        self.log_likelihood += result.get("log_likelihood", 0)
        self.labelled += result.get("correct") is not None
        self.correct += bool(result.get("correct"))
        if "total_prob" in result:
            self.total_probs[float(f"{result['total_prob']:.3g}")] += 1
            self.warnings.update(result["warnings"])

    def lines(self) -> list[str]:
        lines = [
            f"Warning for {count} of {self.rows} rows: {warning}"
            for warning, count in self.warnings.most_common(_MAX_WARNINGS)
        ]
        if (others := len(self.warnings) - _MAX_WARNINGS) > 0:
            lines.append(f"The rows have {others} more kinds of warning.")
        if self.total_probs:
            lines.append(f"The choices' total probability has a median of {self._median():.3g}.")
        return [*lines, self._outcome()]

    def _outcome(self) -> str:
        text = f"Scored {self.rows - self.bad_rows} of {self.rows} rows"
        if self.tokens:
            overall = perplexity(self.log_likelihood, self.tokens)
            text += f": {self.tokens} tokens, perplexity {overall:.2f}"
            text += "" if self.start_token is None else f", {describe_start(self.start_token)}"
        if self.labelled:
            accuracy = self.correct / self.labelled
            is_partial = self.labelled < self.rows - self.bad_rows
            among = f" of {self.labelled} with a label" if is_partial else ""
            text += f": {self.correct} correct{among}, accuracy {accuracy:.4f}"
            if self.labelled > 1:
                error = math.sqrt(accuracy * (1 - accuracy) / (self.labelled - 1))
                text += f", standard error {error:.4f}"
        return f"{text}."

    def _median(self) -> float:
        values = sorted(self.total_probs)
        ranks = list(accumulate(self.total_probs[value] for value in values))
        middle = (ranks[-1] + 1) // 2, ranks[-1] // 2 + 1
        return sum(values[bisect_left(ranks, rank)] for rank in middle) / 2
