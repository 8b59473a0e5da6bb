"""Chooses the fastest runner that gives the untouched model's numbers, and records why."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from logprobe_workers.engine.core import is_out_of_memory
from logprobe_workers.engine.runners.architecture import packing_obstacle
from logprobe_workers.engine.runners.consistency import make_consistent
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.runners.plain import PlainRunner
from logprobe_workers.engine.runners.runner import ModelRunner, UnsupportedModelError
from logprobe_workers.engine.startup.comparison import Comparison
from logprobe_workers.engine.startup.hardware import Hardware
from logprobe_workers.engine.startup.tuning import describe, tune


def build_runner(model: Any, window: int, hardware: Hardware) -> ModelRunner:
    """A runner that has passed the start-up comparison, with only a token pool so far."""
    hardware = hardware.for_dtype(model.dtype)
    make_consistent(model)
    try:
        comparison = Comparison(model, window)
    except Exception as error:
        raise UnsupportedModelError(f"transformers cannot run it: {describe(error)}") from error
    if not comparison.is_finite:
        raise UnsupportedModelError("it produces NaN or infinity; another dtype may help")
    if not comparison.is_causal:
        raise UnsupportedModelError("it is not causal: later tokens change earlier predictions")
    head = model.get_output_embeddings()
    if isinstance(head, torch.nn.Linear) and head.weight.dtype != torch.float32:
        model.set_output_embeddings(hardware.backend.float32_head(head))
    if (obstacle := packing_obstacle(model)) is None:
        try:
            with _as_unsupported():
                runner = PackedRunner(model, window, hardware.backend)
            # How a step's pieces are batched differs each time, so no recording would fit again.
            unfit = ("compiled-layers", "graphs") if runner.costs.state else ()
            return _tuned(runner, model, hardware.without(*unfit), comparison)
        except UnsupportedModelError as error:
            obstacle = str(error)
    return _plain(model, window, hardware, comparison, obstacle)


def _plain(
    model: Any, window: int, hardware: Hardware, comparison: Comparison, reason: str
) -> ModelRunner:
    hardware = hardware.without(*(part.name for part in hardware.parts if part.packed))
    # Eager attention's memory grows with the square of the length, but SDPA ignores a soft cap.
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    fastest = "sdpa" if model._supports_sdpa and not capped else "eager"
    for attention, keeps_caches in dict.fromkeys(
        [(fastest, True), ("eager", True), ("eager", False)]
    ):
        try:
            with _as_unsupported():
                if model._can_set_attn_implementation():
                    model.set_attn_implementation(attention)
                runner = PlainRunner(model, window, hardware.backend, keeps_caches=keeps_caches)
            runner.reason = reason + ("" if keeps_caches else "; its own cache is not usable")
            return _tuned(runner, model, hardware, comparison)
        except UnsupportedModelError as error:
            failure = error
    raise UnsupportedModelError(f"{reason}, and on the plain runner {failure}") from failure


def _tuned(
    runner: ModelRunner, model: Any, hardware: Hardware, comparison: Comparison
) -> ModelRunner:
    def compare() -> None:
        with _as_unsupported():
            mismatch = comparison.mismatch(runner)
        if mismatch is not None:
            raise UnsupportedModelError(mismatch)

    runner.allocate(comparison.pools(runner))
    tune(runner, model, hardware, compare)
    with torch.inference_mode():
        runner.survey(comparison.feeds()[:3])
    return runner


@contextmanager
def _as_unsupported() -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError:
        raise
    except Exception as error:
        if is_out_of_memory(error):  # no reason for another runner, least of all on one rank alone
            raise
        raise UnsupportedModelError(f"it fails at start-up with {describe(error)}") from error
