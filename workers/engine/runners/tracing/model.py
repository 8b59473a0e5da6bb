"""Traces a packed model: one program for its backbone, and one for its output head."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.interface import Array, Layer
from logprobe_workers.engine.kernels.program import (
    Attend,
    History,
    Inject,
    Linear,
    Lookup,
    Program,
    Projection,
    Scan,
)
from logprobe_workers.engine.runners import recurrence
from logprobe_workers.engine.runners.adapter_targets import targets_of
from logprobe_workers.engine.runners.image_inputs import ImageInputs
from logprobe_workers.engine.runners.output_head import OutputHead, backbone_of
from logprobe_workers.engine.runners.packed_attention import attending
from logprobe_workers.engine.runners.routing import Routing
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.runners.tracing import passes
from logprobe_workers.engine.runners.tracing.collectives import collective_rules
from logprobe_workers.engine.runners.tracing.experts import tracing_experts
from logprobe_workers.engine.runners.tracing.recurrences import tracing_recurrences
from logprobe_workers.engine.runners.tracing.rules import RULES
from logprobe_workers.engine.runners.tracing.tracer import RefusingReads, Tracer


class _RecordingAttention:
    def __init__(self, tracer: Tracer, layers: list[Layer]) -> None:
        self.arrays: list[Array] = []
        self._tracer, self._layers = tracer, layers

    def __call__(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, inputs: list[Tensor]
    ) -> Tensor:
        output = self._tracer.new((layer.heads, value.shape[2]))
        kind = partial(Attend, layer=self._layers.index(layer), rule=layer.rule)
        self._tracer.record(kind, output, *(part[0].contiguous() for part in (query, key, value)))
        return output[None]


@torch.inference_mode()
def trace_model(
    model: Any, layers: list[Layer], states: int, routing: Routing, images: ImageInputs
) -> tuple[Program, Program]:
    """Returns the programs from a token's id and position to its final hidden state and routed
    experts, and from that state to its logits. `states` is how many recurrent states the model's
    own code keeps."""
    tracer, backbone = Tracer(RULES | collective_rules(), model.device), backbone_of(model)
    attention = _RecordingAttention(tracer, layers)

    def run_backbone(ids: Tensor, positions: Tensor) -> Tensor:
        with routing.watching() as append_routes, images.injecting(partial(_inject, tracer)):
            position_ids = images.position_ids(positions)
            output = backbone(input_ids=ids, position_ids=position_ids, use_cache=False)
        return append_routes(output.last_hidden_state[0])

    with _naming_layers(tracer, model):
        with (
            attending([(attention, layer, []) for layer in layers]),
            recurrence.decoding(),
            tracing_recurrences(tracer, recurrence.mixers_of(backbone)),
            tracing_experts(tracer, backbone),
        ):
            shapes = (1, 1), (1, images.rope_axes)
            inputs = [tracer.new(shape, torch.int64) for shape in shapes]
            body = trace_function(tracer, run_backbone, inputs)
        # A state that the mixer advanced in some other way has been taken for a constant.
        if sum(isinstance(stage, History | Scan) for stage in body.stages) != states:
            raise UnsupportedModelError("no kernel of ours does its kind of recurrence")
        hidden = tracer.new((1, body.output.size - routing.width))
        return body, trace_function(tracer, OutputHead(model), [hidden])


def trace_function(
    tracer: Tracer, function: Callable[..., Tensor], inputs: list[Tensor]
) -> Program:
    """The program for a function of `inputs`, which come from `tracer.new`."""
    tracer.nodes = []
    with RefusingReads(tracer), tracer:
        result = function(*inputs).flatten().contiguous()
        if not tracer.is_traced(result) or tracer.view(result).buffer.size != len(result):
            result = tracer.new(result.shape).copy_(result)
    output = tracer.view(result).buffer
    nodes = passes.needed_for(output, tracer.nodes)
    return Program(tuple(tracer.view(x).buffer for x in inputs), passes.as_stages(nodes), output)


def _inject(tracer: Tracer, level: int, hidden: Tensor) -> None:
    if tracer.is_traced(hidden):  # some models also look a constant up, such as their padding
        tracer.record(partial(Inject, level=level), hidden[0], hidden[0])


@contextmanager
def _naming_layers(tracer: Tracer, model: Any) -> Iterator[None]:
    """A context in which the layers that adapters may change give their paths to their `Linear` or
    `Lookup`, and norms their parameters' names to their buffers."""
    starts: list[int] = []

    def name(path: str, _layer: Any, _inputs: Any, output: Any) -> None:
        for place in range(starts.pop(), len(tracer.nodes)):
            node = tracer.nodes[place]
            # A router may be a linear layer by its class, and return its choices.
            if isinstance(node, Linear) and node.output.shape[0] == 1 and type(output) is Tensor:
                projection = Projection(path, 0, node.output.size)
                tracer.nodes[place] = replace(node, projections=(projection,))
            elif isinstance(node, Lookup):
                tracer.nodes[place] = replace(node, path=path)

    with ExitStack() as cleanup:
        for target in targets_of(model):
            layer = model.get_submodule(target.path)
            if target.kind == "norm":
                cleanup.callback(layer._parameters.update, dict(layer._parameters))
                for key, values in list(layer.named_parameters()):
                    layer._parameters[key] = tracer.parameter(f"{target.path}.{key}", values)
                continue
            before = layer.register_forward_pre_hook(lambda *_: starts.append(len(tracer.nodes)))
            cleanup.enter_context(before)
            cleanup.enter_context(layer.register_forward_hook(partial(name, target.path)))
        yield
