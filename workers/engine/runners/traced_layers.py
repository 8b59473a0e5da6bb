"""A packed model's layers, traced and run by our own kernels."""

import numpy as np
from torch import Tensor

from logprobe_workers.engine.batch import NO_STATE, Feed
from logprobe_workers.engine.kernels.interface import Array, Backend, Context, Executor
from logprobe_workers.engine.kernels.program import Program
from logprobe_workers.engine.runners.adapters import Adapters
from logprobe_workers.engine.runners.live_weights import LiveWeights, deriving_from
from logprobe_workers.engine.runners.runner import Project, Step
from logprobe_workers.engine.runners.tracing.passes import with_joined_projections


class TracedLayers:
    def __init__(
        self,
        programs: list[Program],
        executor: Executor,
        joins: bool,
        adapters: Adapters,
        weights: LiveWeights | None,
    ) -> None:
        """`programs` are the backbone's and the head's. Joined ones replace them in the list, so
        that nothing keeps a weight once it is packed."""
        if joins:
            with deriving_from(weights):
                programs[:] = map(with_joined_projections, programs)
        if weights is not None:
            weights.follow(programs, executor)
        self._adapted = adapters.follow(programs, executor)
        self.state_bytes = programs[0].state_bytes
        self._backbone, self._head = map(executor.compile, programs)
        self._adapters, self._zero_state = adapters, 0

    def allocate(self, states: int) -> None:
        """Make that many states, and one of zeros for new sequences."""
        self._zero_state = states
        self._backbone.allocate(states + 1)

    def state_arrays(self, feed: Feed, padded: int | None) -> list[Array]:
        """`Context.states`, if the model has any."""
        if not self.state_bytes:
            return []
        moves = np.full((2, padded or len(feed.tokens)), NO_STATE)
        firsts = feed.counts.cumsum() - feed.counts
        moves[0, firsts] = self._zero_state
        if (states := feed.states) is not None:
            moves[0, firsts] = np.where(
                states.sources == NO_STATE, self._zero_state, states.sources
            )
            moves[1, : len(feed.tokens)] = states.saves
        return [moves]

    def adapter_arrays(self, numbers: Array) -> list[Array]:
        """`Context.adapters`, given each token's adapter."""
        return self._adapted.arrays(self._adapters.for_pass(numbers), numbers)

    def run(self, ids: Tensor, positions: Tensor, step: Step, backend: Backend) -> Tensor:
        """[tokens] -> the final hidden states, each followed by its routed experts"""
        states = next(iter(step.states), None)
        context = Context(backend.precision, step.attention, states, step.adapters, step.images)
        return self._backbone([ids, positions], context)

    def output_head(self, backend: Backend, adapters: Array | None = None) -> Project:
        """The head for rows with these adapters, or with one for all."""
        if adapters is not None:
            loaded = self._adapters.for_head(adapters)
            if (adapted := self._adapted.head(self._head, backend, loaded, adapters)) is not None:
                return adapted
        head, context = self._head, Context(backend.precision)  # `self` would hold the backbone
        return lambda hidden: head([hidden], context)
