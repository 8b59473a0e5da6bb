"""What a backend provides. `startup` chooses one, and nothing else asks which device it is on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from logprobe_workers.engine.batch import Feed, SamplingArrays
from logprobe_workers.engine.kernels.distributions import Distributions
from logprobe_workers.engine.kernels.slot_table import SlotTable

Array = NDArray[Any]
Upload = Callable[[Sequence[Array]], list[Tensor]]


class Transfer(Protocol):
    """Copies between host and device. Neither direction waits for the device."""

    def upload(self, arrays: Sequence[Array]) -> list[Tensor]:
        """Returns tensors that may share the arrays' memory, so neither is written afterwards."""

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Array]]:
        """Begins a copy to the host. Calling the result waits for it."""


@dataclass(frozen=True)
class AttentionRule:
    """How one layer turns query-key products into weights."""

    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None


@dataclass(frozen=True, eq=False)
class Layer:
    """One call of attention. Some models make two in a decoder layer."""

    keys: Tensor  # [slots, kv heads, dim]
    values: Tensor  # [slots, kv heads, value dim]; in latent attention, `keys` itself
    heads: int
    rule: AttentionRule
    sinks: Tensor | None = None  # float32 [heads]: one more logit in each softmax, with no value

    @property
    def group(self) -> int:
        return self.heads // self.keys.shape[1]


class Attention(Protocol):
    """Attention for one feed: prepared once on the host, then called by every layer."""

    @property
    def arrays(self) -> list[Array]:
        """The arrays that it needs on the device."""

    def __call__(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, inputs: list[Tensor]
    ) -> Tensor:
        """[tokens, heads or kv heads, dim] -> [tokens, heads, value dim]. `inputs` are the tokens'
        slots and then `arrays`. All keys and values are written before any is read."""


# The last argument is the number of tokens that the feed is padded to, for a graph to replay.
AttentionFactory = Callable[[Feed, SlotTable, list[Layer], int | None], Attention]


class Graphs(Protocol):
    """Runs recorded work again on other arrays of the same shapes."""

    def __contains__(self, arrays: list[Array]) -> bool: ...

    def record(self, arrays: list[Array], work: Callable[[list[Tensor]], Tensor]) -> None: ...

    def replay(self, arrays: list[Array]) -> Tensor:
        """Returns the work's result, which is valid until the next replay."""


@dataclass(frozen=True)
class Backend:
    device: torch.device
    transfer: Transfer
    step_tokens: int  # unless the options say otherwise
    head_bytes: int  # of logits at a time
    float32_head: Callable[[nn.Linear], nn.Module]
    attention: AttentionFactory
    # Rows of logits, and a count of at least 1 -> their distributions, best logits and best ids.
    summarise: Callable[[Tensor, int], tuple[Distributions, Tensor, Tensor]]
    # Rows of logits, which it may overwrite -> a token for each, after temperature and truncation.
    draw: Callable[[Tensor, SamplingArrays, Upload], Tensor]
    joins_projections: bool = False
    compiler: str | Callable[..., Any] | None = None  # a backend of `torch.compile`
    graphs: Callable[[], Graphs] | None = None
    overlaps: bool = False  # whether a step is launched before the last one's results are in
