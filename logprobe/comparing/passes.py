"""Runs each model over the windows once. The base leaves its final hidden states and its head."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from logprobe.calls import PROGRESS_AFTER_SECONDS
from logprobe.comparing.spool import Spool
from logprobe.comparing.windows import Batch, Window
from logprobe.scoring.columns import RULED_OUT
from logprobe_workers.messages.reports import Scores

if TYPE_CHECKING:
    from logprobe.comparing.models import ComparedEngine


@dataclass(frozen=True)
class Measured:
    """A batch of windows, and columns with a row for each of their scored tokens."""

    windows: Batch
    kl: NDArray[np.float64]
    base_logprobs: NDArray[np.float64]
    logprobs: NDArray[np.float64]
    base_top_ids: NDArray[Any]
    top_ids: NDArray[Any]

    def by_window(self) -> Iterator[tuple[Window, slice]]:
        """Yields each window with its rows."""
        first = 0
        for window in self.windows:
            yield window, slice(first, first + window.token_count)
            first += window.token_count


class Passes:
    """Call `run_base` first, and then `run_other` for each other model."""

    def __init__(self, batches: Spool[Batch], tokens: int, progress: bool, cleanup: ExitStack):
        self._batches, self._tokens, self._progress = batches, tokens, progress
        self._cleanup = cleanup
        self._base_scores: Spool[Scores] = Spool(cleanup)
        self._base_head: Callable[[Any], Any]

    def run_base(self, name: str, engine: "ComparedEngine") -> None:
        for _, scores in self._scored(name, engine):
            self._base_scores.append(scores)
        self._base_head = engine.output_head()

    def run_other(self, name: str, engine: "ComparedEngine") -> Spool[Measured]:
        measured: Spool[Measured] = Spool(self._cleanup)
        for (batch, own), base in zip(self._scored(name, engine), self._base_scores, strict=True):
            kl = engine.kl_divergences(own["hidden_states"], self._base_head, base["hidden_states"])
            top_ids = base["top_ids"][:, 0], own["top_ids"][:, 0]
            measured.append(Measured(batch, kl, _logprobs(base), _logprobs(own), *top_ids))
        return measured

    def _scored(self, name: str, engine: "ComparedEngine") -> Iterator[tuple[Batch, Scores]]:
        quiet, delay = not self._progress, PROGRESS_AFTER_SECONDS
        with tqdm(desc=name, total=self._tokens, unit="token", delay=delay, disable=quiet) as bar:
            for batch in self._batches:
                scores = engine.score([x.ids for x in batch], [x.start for x in batch])
                yield batch, scores
                bar.update(len(scores))


def _logprobs(scores: Scores) -> NDArray[np.float64]:
    logprobs = scores["logprobs"].astype(np.float64)
    return np.where(logprobs == -np.inf, RULED_OUT, logprobs)
