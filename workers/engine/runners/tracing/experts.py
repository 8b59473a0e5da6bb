"""Records a mixture's experts, whose own code sorts a step's tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from logprobe_workers.engine.runners.routing import experts_of
from logprobe_workers.engine.runners.tracing.tracer import Tracer


@contextmanager
def tracing_experts(tracer: Tracer, model: nn.Module) -> Iterator[None]:
    """A context in which the modules that use transformers' interface for experts are recorded."""
    modules = experts_of(model).values()
    configs = {id(module.config): module.config for module in modules}.values()
    before = [config._experts_implementation for config in configs]
    ALL_EXPERTS_FUNCTIONS[name := f"logprobe_{id(tracer)}"] = partial(_experts, tracer)
    try:
        for config in configs:
            config._experts_implementation = name
        yield
    finally:
        del ALL_EXPERTS_FUNCTIONS[name]
        for config, implementation in zip(configs, before, strict=True):
            config._experts_implementation = implementation


def _experts(tracer: Tracer, module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """hidden [1, hidden]; chosen and shares [1, k]. The experts are added in the router's order."""

    def project(name: str, rows: Tensor) -> Tensor:
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias", None)
        weight = weight.mT if module.is_transposed else weight
        return tracer.linear(rows, weight, bias if module.has_bias else None, chosen[0])

    rows = hidden.expand(chosen.shape[1], -1)
    if module.has_gate:
        rows = project("down_proj", module._apply_gate(project("gate_up_proj", rows)))
    else:
        rows = project("down_proj", module.act_fn(project("up_proj", rows)))
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, chosen[0])
    return (rows * shares[0, :, None]).sum(0, keepdim=True)
