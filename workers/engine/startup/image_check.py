"""The start-up comparison with an image: a model that fails it serves only text.

A prompt with one small image goes through a whole engine, in two chunks, and a few tokens are
generated. The final hidden states after the image must be eager transformers'.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from logprobe_workers.engine.batch import PROBE_TOKEN
from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.runners.runner import ModelRunner
from logprobe_workers.engine.startup.overlap_check import run_to_the_end
from logprobe_workers.engine.startup.resources import allocate
from logprobe_workers.engine.vision.tower import Tower
from logprobe_workers.messages.images import CannotSeeError, Images
from logprobe_workers.messages.jobs import GenerationJob, Ids, Sampling, Views

_DECODED = 2
# Root-mean-square error of the hidden states, as a share of their size.
_TOLERANCE_FLOAT32 = 1e-3
_TOLERANCE_HALF = 0.1


class ImageComparison:
    def __init__(self, whole: Any, tower: Tower, ids: Ids, images: Images) -> None:
        """`whole` is transformers' multimodal base model, with that tower."""
        self._whole, self._tower, [self._placed] = whole, tower, images
        self.length = len(ids) + _DECODED + 1
        views = Views(hidden_states=True)
        sampling = Sampling(allowed_ids=(PROBE_TOKEN,), seed=0)
        self._job = GenerationJob(
            (ids,),
            (_DECODED + 1,),
            prompt_views=views,
            views=views,
            sampling=sampling,
            starts=(self._placed.stop,),
            images=(images,),
        )

    @torch.inference_mode()
    def run_eager(self) -> None:
        """Computes the reference, and lets go of the model."""
        whole, self._whole = self._whole, None
        tokens = np.append(self._job.prompts[0], [PROBE_TOKEN] * _DECODED)[None]
        inputs = {"input_ids": tokens, **self._placed.image.inputs}
        is_image = np.isin(np.arange(tokens.size), self._placed.positions)[None].astype(np.int64)
        names = {"token_type_ids", "mm_token_type_ids"}
        inputs |= dict.fromkeys(names & set(inspect.signature(whole.forward).parameters), is_image)
        tensors = {name: torch.tensor(x, device=whole.device) for name, x in inputs.items()}
        with self._tower.first_block_only(), _exact_convolutions():
            hidden = whole(**tensors, use_cache=False).last_hidden_state
        self._expected = hidden[0, self._placed.stop - 1 :].cpu().numpy()

    def check(self, runner: ModelRunner) -> None:
        """Raises unless the runner gives the same states. The tower gets the runner's kernels."""
        self._tower.use(runner.backend)
        if runner.pools.slots <= self.length:
            allocate(runner, replace(runner.pools, slots=self.length + 1))
        if (backend := runner.backend).precision != torch.float32:  # its noise could hide a fault
            runner.use(replace(backend, precision=torch.float32, graphs=None))
            try:
                self._compare(runner, _TOLERANCE_FLOAT32)
            finally:
                runner.use(backend)
        is_exact = backend.precision == torch.float32
        self._compare(runner, _TOLERANCE_FLOAT32 if is_exact else _TOLERANCE_HALF)

    def _compare(self, runner: ModelRunner, tolerance: float) -> None:
        self._tower.backend = runner.backend
        chunk = (self._placed.stop - self._placed.start) // 2 + 1
        with self._tower.first_block_only():
            reports = run_to_the_end(EngineCore(runner, chunk, 1, self._tower), self._job)
        parts = [part for x in reports for part in (x.scored, x.generated) if part is not None]
        actual = np.concatenate([part["hidden_states"] for part in parts if len(part)])
        error = np.linalg.norm(actual - self._expected) / np.linalg.norm(self._expected)
        if not error <= tolerance:
            raise CannotSeeError(
                f"after an image its states differ from eager transformers' by {error:.1%} at "
                "start-up"
            )


@contextmanager
def _exact_convolutions() -> Iterator[None]:
    """By default cuDNN rounds a convolution's float32 operands to ten bits. `cudnn.flags` raises in
    a process that has set `torch.backends.fp32_precision`, as transformers' `Trainer` does."""
    settings: Any = torch.backends.cudnn
    usual, settings.conv.fp32_precision = settings.conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.conv.fp32_precision = usual
