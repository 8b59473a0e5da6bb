"""Chooses the fastest runner that gives the untouched model's numbers, and records why."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from workers.engine.kernels.reference.attention import ReferenceAttention
from workers.engine.kernels.x86.trial import native_kernels_pay
from workers.engine.runners.architecture import packing_obstacle
from workers.engine.runners.linear import install_native_layers, widen_head
from workers.engine.runners.packed import PackedRunner
from workers.engine.runners.plain import PlainRunner
from workers.engine.runners.runner import ModelRunner, UnsupportedModelError
from workers.engine.startup.attention_check import check_attention
from workers.engine.startup.comparison import SLOTS_NEEDED, Comparison

logger = logging.getLogger(__name__)

Built = TypeVar("Built", bound=ModelRunner)


class NativeKernelsError(UnsupportedModelError):
    """The faster CPU layers do not suit the model, and have replaced its own: load it again."""


def build_runner(
    model: Any, window: int, *, native: bool = True, kernel: bool | None = None
) -> ModelRunner:
    """A runner that has passed the start-up comparison, with only a token pool so far. `kernel`
    says whether to try the Triton kernel; by default a GPU does."""
    try:
        comparison = Comparison(model, window)
    except Exception as error:
        raise UnsupportedModelError(f"transformers cannot run it: {_describe(error)}") from error
    if not comparison.is_finite:
        raise UnsupportedModelError("it produces NaN or infinity; another dtype may help")
    if not comparison.is_causal:
        raise UnsupportedModelError("it is not causal: later tokens change earlier predictions")
    widen_head(model)
    if (obstacle := packing_obstacle(model, window)) is not None:
        return _plain(model, window, comparison, obstacle)
    kernel = model.device.type == "cuda" if kernel is None else kernel
    try:
        runner = _packed(model, window, comparison, kernel)
    except UnsupportedModelError as error:
        return _plain(model, window, comparison, str(error))
    on_cpu = model.device.type == "cpu" and model.dtype == torch.float32
    if not (native and on_cpu and not kernel and native_kernels_pay()):
        return runner
    del runner  # it holds the stock head
    try:
        install_native_layers(model)
        return _checked(lambda: _with_native_attention(PackedRunner(model, window)), comparison)
    except Exception as error:
        raise NativeKernelsError(_describe(error)) from error


def _packed(model: Any, window: int, comparison: Comparison, kernel: bool) -> ModelRunner:
    if not kernel:
        return _checked(lambda: PackedRunner(model, window), comparison)
    try:
        return _checked(lambda: _with_kernel(PackedRunner(model, window)), comparison)
    except UnsupportedModelError as error:
        failure = error
    runner = _checked(lambda: PackedRunner(model, window), comparison)
    return _without_kernel(runner, failure)


def _with_native_attention(runner: PackedRunner) -> PackedRunner:
    from workers.engine.kernels.x86.attention import NativeAttention

    check_attention(NativeAttention, runner.layers)
    runner.attention = NativeAttention
    runner.reason += ", with the native CPU kernels"
    return runner


def _with_kernel(runner: PackedRunner) -> PackedRunner:
    # A fault here may be one GPU's alone. Not raising keeps tensor-parallel ranks in step.
    try:
        from workers.engine.kernels.cuda.attention import KernelAttention

        check_attention(KernelAttention, runner.layers)
    except Exception as error:
        return _without_kernel(runner, error)
    runner.attention = KernelAttention
    runner.reason += ", with the Triton kernel"
    return runner


def _without_kernel(runner: PackedRunner, error: Exception) -> PackedRunner:
    logger.warning("Attention runs in PyTorch: the Triton kernel failed.", exc_info=error)
    runner.attention = ReferenceAttention
    runner.reason += f", with PyTorch attention; the Triton kernel failed: {_describe(error)}"
    return runner


def _plain(model: Any, window: int, comparison: Comparison, reason: str) -> ModelRunner:
    def build(attention: str, keeps_caches: bool) -> ModelRunner:
        if model._can_set_attn_implementation():
            model.set_attn_implementation(attention)
        return PlainRunner(model, window, keeps_caches=keeps_caches)

    # Eager attention's memory grows with the square of the length, but SDPA ignores a soft cap.
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    fastest = "sdpa" if model._supports_sdpa and not capped else "eager"
    for attention, keeps_caches in dict.fromkeys(
        [(fastest, True), ("eager", True), ("eager", False)]
    ):
        try:
            runner = _checked(partial(build, attention, keeps_caches), comparison)
        except UnsupportedModelError as error:
            failure = error
        else:
            runner.reason = reason + ("" if keeps_caches else "; its own cache is not usable")
            return runner
    raise UnsupportedModelError(f"{reason}, and on the plain runner {failure}") from failure


def _checked(build: Callable[[], Built], comparison: Comparison) -> Built:
    try:
        runner = build()
        runner.allocate(SLOTS_NEEDED)
        mismatch = comparison.mismatch(runner)
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"it fails at start-up with {_describe(error)}") from error
    if mismatch is not None:
        raise UnsupportedModelError(mismatch)
    return runner


def _describe(error: Exception) -> str:
    if isinstance(error, UnsupportedModelError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}"
