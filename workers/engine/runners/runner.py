"""What the engine needs from a model."""

from typing import Protocol

import torch
from torch import Tensor

from workers.engine.scheduling.step import Segment
from workers.messages.jobs import Ids


class Runner(Protocol):
    device: torch.device
    vocab_size: int
    capacity: int  # slots
    whole_prompts: bool  # a prompt may not be cut into chunks
    shares_prefixes: bool  # a position's value depends on nothing but the tokens up to it

    def forward(self, segments: list[Segment]) -> Tensor:
        """Compute the segments' new positions into their slots. A segment's context may lie in an
        earlier segment of the same call. Returns whether all of it is finite, as a 0-d tensor."""

    def logits(self, slots: Ids) -> Tensor:
        """The model's own logits after the slots' tokens: float32 [slots, vocabulary]."""


class ModelRunner(Runner, Protocol):
    """What loading needs besides."""

    dtype: torch.dtype
    kind: str
    reason: str  # why this runner serves the model

    @property
    def bytes_per_slot(self) -> int: ...

    def allocate(self, capacity: int) -> None:
        """Replace the pool with an empty one."""


class UnsupportedModelError(Exception):
    """A runner would not give this model's own numbers."""
