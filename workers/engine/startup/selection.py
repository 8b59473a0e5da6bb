"""Chooses the fastest runner that gives eager transformers' numbers, and records why."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from logprobe_workers.engine.runners.architecture import packing_obstacle
from logprobe_workers.engine.runners.consistency import make_consistent, repeat_key_heads
from logprobe_workers.engine.runners.live_weights import LiveWeights
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.runners.plain import PlainRunner
from logprobe_workers.engine.runners.runner import ModelRunner, UnsupportedModelError
from logprobe_workers.engine.runners.stored_weights import compute_in_float32
from logprobe_workers.engine.startup.comparison import Comparison
from logprobe_workers.engine.startup.failures import as_unsupported, one_line
from logprobe_workers.engine.startup.hardware import Hardware
from logprobe_workers.engine.startup.tuning import enable_parts


def build_runner(
    model: Any,
    window: int,
    hardware: Hardware,
    update_dtype: torch.dtype | None = None,
    while_eager: Callable[[], None] = lambda: None,
) -> ModelRunner:
    """Returns a runner that has passed the start-up comparison. Its pools are still tiny. With an
    `update_dtype` its weights can be replaced by any values of that type. `while_eager` is called
    when the model computes in float32, and is otherwise still transformers' own."""
    compute_in_float32(model, update_dtype)
    weights = None if update_dtype is None else LiveWeights(model)
    make_consistent(model)
    try:
        comparison = Comparison(model, window)
    except Exception as error:
        raise UnsupportedModelError(f"transformers cannot run it: {one_line(error)}") from error
    if not comparison.is_finite:
        raise UnsupportedModelError("it produces NaN or infinity")
    if not comparison.is_causal:
        raise UnsupportedModelError("it is not causal: later tokens change earlier predictions")
    while_eager()
    if (obstacle := packing_obstacle(model)) is None:
        try:
            with as_unsupported():
                runner = PackedRunner(model, window, hardware.backend, weights)
            if weights is not None:
                weights.check_aliases(x.sinks for x in runner.layers if x.sinks is not None)
            return _checked(runner, hardware, comparison)
        except UnsupportedModelError as error:
            obstacle = str(error)
    return _plain(model, window, hardware, comparison, obstacle, weights)


def _plain(
    model: Any,
    window: int,
    hardware: Hardware,
    comparison: Comparison,
    reason: str,
    weights: LiveWeights | None,
) -> ModelRunner:
    hardware = hardware.without(*(part.name for part in hardware.parts if part.packed))
    # Eager attention's memory grows with the square of the length, but SDPA ignores a soft cap.
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    fastest = "sdpa" if model._supports_sdpa and not capped else "eager"
    if hardware.is_gpu:
        repeat_key_heads(model)
    for attention, keeps_caches in dict.fromkeys(
        [(fastest, True), ("eager", True), ("eager", False)]
    ):
        try:
            with as_unsupported():
                if model._can_set_attn_implementation():
                    model.set_attn_implementation(attention)
                runner = PlainRunner(
                    model, window, hardware.backend, weights, keeps_caches=keeps_caches
                )
            runner.reason = reason + ("" if keeps_caches else "; its own cache is not usable")
            return _checked(runner, hardware, comparison)
        except UnsupportedModelError as error:
            failure = error
    raise UnsupportedModelError(f"{reason}, and on the plain runner {failure}") from failure


def _checked(runner: ModelRunner, hardware: Hardware, comparison: Comparison) -> ModelRunner:
    @as_unsupported()
    def compare() -> None:
        if (mismatch := comparison.mismatch(runner)) is not None:
            raise UnsupportedModelError(mismatch)

    runner.allocate(comparison.pools(runner))
    if runner.backend.precision != torch.float32:
        with as_unsupported():
            comparison.allow_for_rounding(runner)
        runner.reason += " but for half precision's rounding" * (runner.kind == "packed")
    in_use = {part.name for part in enable_parts(runner, hardware, compare)}
    runner.varies_because = _why_bits_vary(runner, hardware, in_use, comparison)
    with torch.inference_mode():
        runner.survey(comparison.feeds()[:3])
    if runner.weights is not None:
        runner.weights.check_unchanged()
    return runner


def _why_bits_vary(
    runner: ModelRunner, hardware: Hardware, in_use: Collection[str], comparison: Comparison
) -> str | None:
    if runner.kind != "packed":
        return "the plain runner leaves the model's arithmetic to PyTorch"
    if not hardware.parts_for_same_bits:
        return "this device has no kernels of ours"
    if missing := [name for name in hardware.parts_for_same_bits if name not in in_use]:
        return f"PyTorch does the work of {', '.join(missing)}"
    return None if comparison.has_same_bits(runner) else "two ways of batching differ at start-up"
