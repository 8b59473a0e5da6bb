"""A packed model's layers, run by its own code in PyTorch."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.kernels.interface import Array, Backend, Layer
from logprobe_workers.engine.kernels.program import Program
from logprobe_workers.engine.runners import adapter_hooks, recurrence
from logprobe_workers.engine.runners.adapters import Adapters
from logprobe_workers.engine.runners.image_inputs import ImageInputs
from logprobe_workers.engine.runners.output_head import OutputHead, backbone_of
from logprobe_workers.engine.runners.packed_attention import attending
from logprobe_workers.engine.runners.routing import Routing
from logprobe_workers.engine.runners.runner import Project, Step
from logprobe_workers.engine.runners.stored_weights import call_with_products, multiplying_with
from logprobe_workers.engine.runners.tracing.model import trace_model


class EagerLayers:
    def __init__(
        self,
        model: Any,
        layers: list[Layer],
        hidden: Tensor,
        adapters: Adapters,
        routing: Routing,
        images: ImageInputs,
    ) -> None:
        """`layers` are its calls of attention, and `hidden` is any final state [1, hidden]."""
        self._model, self._layers, self._adapters, self._routing = model, layers, adapters, routing
        self._backbone, self._head = backbone_of(model), OutputHead(model)
        self._images = images
        self._recurrence = recurrence.Recurrence(self._backbone, hidden)
        self._programs: tuple[Program, Program] | None = None
        self.state_bytes = self._recurrence.state_bytes

    def allocate(self, states: int) -> None:
        self._recurrence.allocate(states)

    def state_arrays(self, feed: Feed, padded: int | None) -> list[Array]:
        return self._recurrence.arrays(feed) if self.state_bytes else []

    def adapter_arrays(self, numbers: Array) -> list[Array]:
        return [numbers]

    def run(self, ids: Tensor, positions: Tensor, step: Step, backend: Backend) -> Tensor:
        """[tokens] -> the final hidden states, each followed by its routed experts"""
        with ExitStack() as contexts:
            if step.adapter_numbers is not None:
                hooks = self._adapters.hooks(step.adapter_numbers)
                contexts.enter_context(adapter_hooks.applied(hooks, *step.adapters))
            if step.images is not None:
                contexts.enter_context(self._images.injecting(step.images.inject))
            contexts.enter_context(attending(step.attention))
            contexts.enter_context(recurrence.running(step.states))
            contexts.enter_context(multiplying_with(backend))
            append_routes = contexts.enter_context(self._routing.watching())
            output = self._backbone(
                input_ids=ids[None],
                position_ids=self._images.position_ids(positions),
                use_cache=False,
            )
        return append_routes(output.last_hidden_state[0])

    def output_head(self, backend: Backend, adapters: Array | None = None) -> Project:
        """The head for rows with these adapters, or with one for all."""
        head = partial(call_with_products, backend, self._head)
        return self._adapters.hooked_head(head, backend, adapters)

    def programs(self) -> tuple[Program, Program]:
        """The backbone and the head, traced."""
        if self._programs is None:
            states = self._recurrence.pool_count
            self._programs = trace_model(
                self._model, self._layers, states, self._routing, self._images
            )
        return self._programs

    def give_up_weights(self) -> list[Program]:
        """Returns the programs, which are then the weights' only holders. The model is unusable."""
        programs, self._programs = list(self.programs()), None
        for module in self._model.modules():
            module._parameters.update(dict.fromkeys(module._parameters))
            vars(module).pop("latent", None)  # it has views of a weight
        return programs
