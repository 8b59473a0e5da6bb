"""Reduces one model's measurements to its figures, a batch at a time."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from logprobe.comparing.passes import Measured
from logprobe.comparing.spool import Spool
from logprobe.results.comparisons import Divergence, Place
from logprobe.results.scores import perplexity

if TYPE_CHECKING:
    from logprobe.comparing.models import ComparedTokenizer

_WORST_PLACES = 5
_CONTEXT_TOKENS = 16
_DIGIT_BITS = 16


def divergence_of(
    name: str, size: int, measured: Spool[Measured], base: "ComparedTokenizer"
) -> Divergence:
    def total(column: Callable[[Measured], NDArray[Any]]) -> float:
        return math.fsum(column(batch).sum() for batch in measured)

    def prob_changes(batch: Measured) -> NDArray[Any]:
        return np.exp(batch.logprobs) - np.exp(batch.base_logprobs)

    def kl_columns() -> Iterator[NDArray[np.float64]]:
        return (batch.kl for batch in measured)

    count = sum(map(len, kl_columns()))
    mean = total(lambda batch: batch.kl) / count
    return Divergence(
        model=name,
        size_bytes=size,
        mean_kl=mean,
        mean_kl_standard_error=_standard_error(measured, mean, count),
        median_kl=quantile(kl_columns, count, 0.5),
        p99_kl=quantile(kl_columns, count, 0.99),
        max_kl=max(float(column.max()) for column in kl_columns()),
        same_top_token=total(lambda batch: batch.top_ids == batch.base_top_ids) / count,
        perplexity=perplexity(total(lambda batch: batch.logprobs), count),
        base_perplexity=perplexity(total(lambda batch: batch.base_logprobs), count),
        mean_prob_change=total(prob_changes) / count,
        rms_prob_change=math.sqrt(total(lambda batch: prob_changes(batch) ** 2) / count),
        worst_places=heapq.nlargest(
            _WORST_PLACES, _candidates(measured, base), lambda place: place.kl
        ),
    )


def quantile(parts: Callable[[], Iterable[NDArray[np.float64]]], count: int, share: float) -> float:
    """Returns `np.quantile` of `count` values, none negative, that `parts` can read again."""
    place = share * (count - 1)
    low, high = (_select(parts, rank) for rank in (math.floor(place), math.ceil(place)))
    return low if low == high else low + (high - low) * (place % 1)


def _select(parts: Callable[[], Iterable[NDArray[np.float64]]], rank: int) -> float:
    """Returns the value of that rank, from 0, by radix selection. Floats that are not negative
    sort as their bits do, and each pass finds the next digit of those."""
    prefix = 0
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts = np.zeros(1 << _DIGIT_BITS, np.int64)
        for part in parts():
            bits = np.abs(part).view(np.int64) >> shift  # -0.0 has a sign bit
            np.add.at(counts, bits[bits >> _DIGIT_BITS == prefix] % len(counts), 1)
        digit = int(counts.cumsum().searchsorted(rank, side="right"))
        rank -= int(counts[:digit].sum())
        prefix = prefix << _DIGIT_BITS | digit
    return float(np.int64(prefix).view(np.float64))


def _standard_error(measured: Spool[Measured], mean: float, count: int) -> float | None:
    """Returns the mean's standard error with each window as one observation, weighted by its
    tokens. The tokens of a window are far from independent."""
    squares, windows = 0.0, 0
    for batch in measured:
        for window, rows in batch.by_window():
            squares += (float(batch.kl[rows].sum()) - mean * window.token_count) ** 2
            windows += 1
    return math.sqrt(squares * windows / (windows - 1)) / count if windows > 1 else None


def _candidates(measured: Spool[Measured], base: "ComparedTokenizer") -> Iterator[Place]:
    """Yields the worst places of each batch, leaving out those where the models agree."""
    for batch in measured:
        ends = np.cumsum([window.token_count for window in batch.windows])
        for row in np.argsort(-batch.kl, kind="stable")[:_WORST_PLACES].tolist():
            if batch.kl[row] > 0:
                number = int(ends.searchsorted(row, side="right"))
                window = batch.windows[number]
                index = len(window.ids) - (int(ends[number]) - row)
                before = base.vocabulary.join(window.ids[:index][-_CONTEXT_TOKENS:])
                yield Place(
                    kl=float(batch.kl[row]),
                    line=window.line,
                    message=window.message,
                    position=window.position + index - window.start,
                    context=before.decode(errors="replace"),
                    token=base.token_names[int(window.ids[index])],
                    base_prob=math.exp(batch.base_logprobs[row]),
                    prob=math.exp(batch.logprobs[row]),
                    base_top_token=base.token_names[int(batch.base_top_ids[row])],
                    top_token=base.name_of(int(batch.top_ids[row])),
                )
