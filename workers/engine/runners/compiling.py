"""Compiles a model a layer at a time, so that one compilation serves all of its layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.fx.experimental import _config as shape_config
from transformers.modeling_layers import GradientCheckpointingLayer

from logprobe_workers.engine.runners.runner import UnsupportedModelError


def compile_layers(model: nn.Module, compiler: str | Callable[..., Any]) -> None:
    """Wrap each layer in `torch.compile`. The first pass compiles: run it in `compiling_now`."""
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
    """Compiler settings under which the number of tokens is a dynamic size of its own."""
    shapes: Any = shape_config
    with (
        torch._dynamo.config.patch(specialize_float=True),
        shapes.patch(use_duck_shape=False),
        # Or it would time several orders of summation, and two starts could differ.
        inductor_config.patch(deterministic=True),
    ):
        yield


def _layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
