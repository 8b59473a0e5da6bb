"""What the engine needs from a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.kernels.interface import Array, AttentionCall, Backend, ImageRows
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.pools import Costs, Pools, Traits
from logprobe_workers.messages.adapters import Adapter

# Final hidden states [rows, hidden] -> float32 logits [rows, vocabulary]
Project = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Step:
    """What a model's layers need of a packed step, besides its tokens and their positions."""

    attention: list[AttentionCall]
    states: list[Tensor]  # the layers' own `state_arrays`, on the device
    adapter_numbers: Array | None  # [tokens], if any token may have an adapter
    adapters: list[Tensor]  # the layers' own `adapter_arrays` for those, on the device
    images: ImageRows | None


class Runner(Protocol):
    backend: Backend
    table: SlotTable
    vocab_size: int
    traits: Traits
    pools: Pools
    recomputed_tokens: int  # a running total of the context tokens that it had to recompute

    def forward(self, feed: Feed) -> Tensor | None:
        """Compute the new positions into their slots. Returns whether all of it is finite, as a
        0-d tensor, or None if there were none."""

    def logits(self, slots: Tensor, adapters: Array | None = None) -> Tensor:
        """The model's own logits after the slots' tokens: float32 [slots, vocabulary]. `adapters`
        are the numbers of those that the slots were computed with, if any was."""

    def hidden_states(self, slots: Tensor) -> Tensor:
        """The slots' final hidden states: float32 [slots, hidden]."""

    def routed_experts(self, slots: Tensor) -> Tensor:
        """The experts that the slots' tokens went through: int32 [slots, layers, k]. Both sizes
        are 0 unless the model has experts whose choices can be seen."""

    def output_head(self, adapter: int = 0) -> Project:
        """The output head, with that adapter's changes. It holds none of the model's other layers,
        so it may outlive the runner and the adapter."""


class AdapterLoader(Protocol):
    def load(self, number: int, adapter: Adapter) -> None:
        """Load an adapter, from any thread. Feeds may then use its number."""

    def drop(self, number: int) -> None: ...


class ModelRunner(Runner, Protocol):
    """A runner, with what start-up needs of it besides."""

    kind: str
    reason: str  # why this runner serves the model
    varies_because: str | None  # why a token's bits may follow how it is computed, if they may
    cannot_see_because: str | None  # why its feeds may have no images, if they may not

    @property
    def weights(self) -> Any:
        """Its `LiveWeights`, or None if it was built to take no updates."""

    @property
    def costs(self) -> Costs: ...

    @property
    def adapters(self) -> AdapterLoader: ...

    def use(self, backend: Backend) -> None: ...

    def write_weights(self, tensors: Iterable[tuple[list[str], Tensor]]) -> None:
        """Give the named parameters new values. Every slot is stale afterwards."""

    def survey(self, feeds: list[Feed]) -> None:
        """Learn from these passes which layers an adapter may change. Call it after `use`."""

    def allocate(self, pools: Pools) -> None:
        """Replace the pools and the table with empty ones."""


class UnsupportedModelError(Exception):
    """A runner would not give this model's own numbers."""


class GraphError(Exception):
    """The pool is allocated, but its graphs could not be recorded. The cause says why."""


@contextmanager
def context_value(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Set a context variable for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
