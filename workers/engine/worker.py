"""The device's side of a step: a batch goes in, and its outcome can be fetched later."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from logprobe_workers.engine.batch import Batch, Features, Outcome
from logprobe_workers.engine.head.head import Head
from logprobe_workers.engine.kernels.interface import Array
from logprobe_workers.engine.runners.runner import Runner
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.reports import Scores


@dataclass(frozen=True)
class Pending:
    """A launched step, whose outcome may still be on the device."""

    names: list[list[list[str]]]  # of the columns of each part of each of the head's results
    # Those columns, any routed experts, and then whether all states were finite.
    fetch: Callable[[], list[Array]]
    error: Exception | None = None
    has_routes: bool = False

    def result(self) -> Outcome:
        """Waits for the device. A launch's own error is raised here too."""
        if self.error is not None:
            raise self.error
        arrays = iter(self.fetch())
        best, *groups = [
            _joined([{name: next(arrays) for name in part} for part in parts])
            for parts in self.names
        ]
        routed = next(arrays) if self.has_routes else None
        # A broken logit shows in its row's normaliser, and so in the best logprob.
        if not all(arrays) or (best.columns and not np.isfinite(best["top_logprobs"][:, 0]).all()):
            raise RequestError(
                "The model produced NaN or infinity for this input.", status=500, code="not_finite"
            )
        return Outcome(best, tuple(groups), routed)


class Worker:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._head = Head(runner)

    def launch(self, batch: Batch) -> Pending:
        try:
            with torch.inference_mode():
                return self._launch(batch)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the step's memory
            return Pending([], list, error)

    def _launch(self, batch: Batch) -> Pending:
        if (feed := batch.feed) is not None and (parts := batch.features) is not None:
            feed = replace(feed, features=Features(parts.places, torch.cat(parts.values)))
        finite = None if feed is None else self._runner.forward(feed)
        results = self._head.launch(batch)
        tensors = [tensor for parts in results for part in parts for tensor in part.values()]
        if batch.routed_slots is not None:
            [slots] = self._runner.backend.transfer.upload([batch.routed_slots])
            tensors.append(self._runner.routed_experts(slots))
        tensors += () if finite is None else (finite,)
        fetch = self._runner.backend.transfer.download(tensors) if tensors else list
        names = [[list(part) for part in parts] for parts in results]
        return Pending(names, fetch, has_routes=batch.routed_slots is not None)


def _joined(parts: list[dict[str, Array]]) -> Scores:
    if len(parts) <= 1:
        return Scores(parts[0] if parts else {})
    return Scores({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
