"""Takes a model's vision tower through start-up. Whatever fails here, the model serves text."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from logprobe_workers.checkpoints.checkpoint import Checkpoint
from logprobe_workers.engine.runners.runner import ModelRunner
from logprobe_workers.engine.startup.failures import one_line
from logprobe_workers.engine.startup.hardware import Hardware
from logprobe_workers.engine.startup.image_check import ImageComparison
from logprobe_workers.engine.startup.towers import family_of, take_tower
from logprobe_workers.engine.startup.weights import held_type
from logprobe_workers.engine.vision.tower import Tower
from logprobe_workers.messages.images import CannotSeeError
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.images.sample import sample_prompt
from logprobe_workers.text.tokens.loading import load_tokenizer

logger = logging.getLogger(__name__)


class VisionStartup:
    """All tensor-parallel ranks go through its three stages together."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware
    ) -> None:
        """Takes the tower out of a model that has just been loaded."""
        self._hardware = hardware
        self.tower: Tower | None = None
        self.cannot_see_because: str | None = None
        self._comparison: ImageComparison | None = None
        with self._or_text_only():
            family = family_of(checkpoint)
            if held_type(checkpoint, options) is not None:
                raise CannotSeeError("--weight-updates would not reach its vision tower")
            ids, images = sample_prompt(checkpoint, load_tokenizer(checkpoint, options)[0])
            self.tower, whole = take_tower(model, checkpoint, family, hardware)
            self._comparison = ImageComparison(whole, self.tower, ids, images)
            if self._comparison.length > checkpoint.window:
                raise CannotSeeError("its context window is too short for an image")

    def run_eager(self) -> None:
        """Computes the reference, before a runner changes the model."""
        if self._comparison is not None:
            with self._or_text_only():
                self._comparison.run_eager()

    def check(self, runner: ModelRunner) -> None:
        if self._comparison is not None:
            with self._or_text_only():
                if runner.cannot_see_because is not None:
                    raise CannotSeeError(runner.cannot_see_because)
                self._comparison.check(runner)

    @contextmanager
    def _or_text_only(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.debug("The model cannot take images.", exc_info=error)
            self._hardware.agree(error)
            is_reason = isinstance(error, CannotSeeError)
            self._give_up(
                str(error) if is_reason else f"an image fails at start-up with {one_line(error)}"
            )
        else:
            if not self._hardware.agree(None):
                self._give_up("an image fails on another rank at start-up")

    def _give_up(self, reason: str) -> None:
        self.tower, self._comparison, self.cannot_see_because = None, None, reason
