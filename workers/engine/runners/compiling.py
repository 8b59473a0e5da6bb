"""Compiles a model a layer at a time, so that one compilation serves all of its layers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.fx.experimental import _config as shape_config
from transformers.modeling_layers import GradientCheckpointingLayer

from logprobe_workers.engine.runners.runner import UnsupportedModelError


def compile_layers(model: nn.Module, compiler: str | Callable[..., Any]) -> None:
    """The work is done by the first pass, which belongs in `compiling_now`."""
    if not (layers := _layers(model)):
        raise UnsupportedModelError("its decoder layers cannot be found")
    for layer in layers:
        vars(layer)["forward"] = torch.compile(
            layer.forward, backend=compiler, dynamic=True, fullgraph=True
        )


def restore_layers(model: nn.Module) -> None:
    for layer in _layers(model):
        vars(layer).pop("forward", None)


@contextmanager
def compiling_now() -> Iterator[None]:
    """Only the number of tokens varies, and it is no other size even where it equals one."""
    shapes: Any = shape_config
    with (
        torch._dynamo.config.patch(specialize_float=True),
        shapes.patch(use_duck_shape=False),
        # Or it would time several orders of summation, and two starts could differ.
        inductor_config.patch(deterministic=True),
    ):
        yield


def never_compiling() -> AbstractContextManager[Any]:
    """A step that the compiled code does not fit runs as it is written. Compiling again would
    stall every stream, for code that start-up has not compared."""
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("eager_on_recompile")
    return stance


def uncompiled() -> AbstractContextManager[Any]:
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


def _layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
