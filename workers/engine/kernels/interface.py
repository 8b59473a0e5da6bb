"""What a backend provides. `startup` chooses one, and nothing else asks which device it is on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from logprobe_workers.engine.batch import Feed, SamplingArrays
from logprobe_workers.engine.kernels.distributions import Distributions
from logprobe_workers.engine.kernels.program import AttentionRule, Matrix, Program
from logprobe_workers.engine.kernels.slot_table import SlotTable

Array = NDArray[Any]
Upload = Callable[[Sequence[Array]], list[Tensor]]


class Transfer(Protocol):
    """Copies between host and device. Neither direction waits for the device."""

    def upload(self, arrays: Sequence[Array]) -> list[Tensor]:
        """Returns tensors that may share the arrays' memory, so neither is written afterwards."""

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Array]]:
        """Begins a copy to the host. Calling the result waits for it."""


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
        """[tokens, heads or kv heads, dim] -> [tokens, heads, value dim], all float32. `inputs` are
        the tokens' slots and then `arrays`. All keys and values are written before any is read."""


# The last argument is the number of tokens that the feed is padded to, for a graph to replay.
AttentionFactory = Callable[[Feed, SlotTable, list[Layer], int | None], Attention]

AttentionCall = tuple[Attention, Layer, list[Tensor]]  # with the inputs that it takes


@dataclass(frozen=True)
class Factors:
    """A LoRA adapter's change to a layer: its output grows by `inputs @ down.T @ up.T`, where an
    embedding's input is one-hot. With DoRA, `gains` then multiply all of it but the bias."""

    down: Tensor  # float32 [rank, inputs], lora_A
    up: Tensor  # float32 [outputs, rank], lora_B times the scale
    gains: Tensor | None = None  # contiguous float32 [outputs]; read in place, so they may change


@dataclass(frozen=True)
class Changes:
    """What an adapter changes in an executor's programs."""

    factors: Mapping[str, Factors]  # by the path of a `Projection` or a `Lookup`
    tables: Mapping[str, Tensor] = field(default_factory=dict)  # [rows, size] for a `Lookup`'s own
    vectors: Mapping[str, Tensor] = field(default_factory=dict)  # float32, by `Buffer.parameter`


@dataclass(frozen=True)
class ImageRows:
    """A feed's `Features`, on the device."""

    places: Tensor  # [image tokens]
    values: Tensor  # float32 [image tokens, levels, hidden]

    def inject(self, level: int, hidden: Tensor) -> None:
        """Does the work of an `Inject` on [tokens, hidden], in place."""
        rows = self.values[:, level]
        if level:
            rows = hidden.index_select(0, self.places) + rows
        hidden.index_copy_(0, self.places, rows)


@dataclass(frozen=True)
class Context:
    """What a program needs of a step, besides each token's inputs."""

    precision: torch.dtype  # in half precision, products may round their operands
    attention: Sequence[AttentionCall] = ()
    # int64 [2, tokens]: the recurrent state to load before each token, and where to save the state
    # after it. A negative number is none. A token may load what an earlier one saves.
    states: Tensor | None = None
    adapters: Sequence[Tensor] = ()  # `Executor.adapter_arrays`, if any token may have an adapter
    images: ImageRows | None = None


class Executable(Protocol):
    def __call__(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        """[tokens] or [tokens, size], of any type -> a new float32 [tokens, size], whose rows may
        have gaps between them."""

    def allocate(self, states: int) -> None:
        """Makes room for that many recurrent states, all of zeros."""


class Executor(Protocol):
    """Runs the programs of one model on a device."""

    def compile(self, program: Program) -> Executable:
        """Takes and packs each of the program's matrices that an earlier program did not have.
        Any thread may call it, and may run a program that only looks rows up."""

    def write(self, matrix: Matrix, first: int, weights: Tensor) -> None:
        """Replaces a packed matrix's columns from `first` on, in place. `weights` [groups, columns,
        depth] may be on the host, and their values fit the matrix's type."""

    def pack_adapter(self, changes: Changes) -> Any:
        """Lays out an adapter for the programs compiled so far. Any thread may call it."""

    def adapter_arrays(self, adapters: Mapping[int, Any], numbers: Array) -> list[Array]:
        """What the next run needs on the device to apply packed adapters, which the caller keeps.
        `numbers` has each token's key in `adapters`; a token with any other has none."""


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
    # For layers that PyTorch runs: float32 rows [rows, depth], 16-bit weights [width, depth] and
    # the precision -> float32 [rows, width].
    product: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    attention: AttentionFactory
    # Rows of logits, and a count of at least 1 -> their distributions, best logits and best ids.
    summarise: Callable[[Tensor, int], tuple[Distributions, Tensor, Tensor]]
    # Rows of logits, which it may overwrite -> a token for each, after temperature and truncation.
    # A contiguous tensor as the last argument gets the very probabilities that they came from.
    draw: Callable[[Tensor, SamplingArrays, Upload, Tensor | None], Tensor]
    precision: torch.dtype = torch.float32  # of keys and values, and the least of operands
    kind: str = ""  # of device, as far as it decides the last bits
    executor: Callable[[], Executor] | None = None  # without one, PyTorch runs the layers
    joins_projections: bool = False  # whether products of one input become one
    graphs: Callable[[], Graphs] | None = None
    overlaps: bool = False  # whether a step is launched before the last one's results are in
