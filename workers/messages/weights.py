"""A model's live weights: a log of states in a store that every process can read, and commands.

An update stores its tensors, and then takes effect by one write: that of the next state. Each job
names the state that its ingress found, and a replica that is behind catches up before it runs the
job. So nothing depends on a message that a process might miss, or on a process that might be lost.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from logprobe_workers.messages.adapters import ByteStore
from logprobe_workers.messages.errors import RequestError

WEIGHTS_CHANGED = "weights_changed"

# What a pause does to running generations: ends them, lets them end, or holds them.
PauseMode = Literal["abort", "wait", "keep"]


@dataclass(frozen=True, order=True)
class WeightVersion:
    number: int = 0  # of updates so far
    name: str = "0"
    digest: str | None = None  # of all tensors that updates have replaced


@dataclass(frozen=True)
class StoredTensor:
    key: str
    size: int  # in bytes
    dtype: str
    shape: list[int]
    digest: str


@dataclass(frozen=True)
class LiveState:
    number: int = 0  # its place in the log
    pause: PauseMode | None = None
    version: WeightVersion = WeightVersion()
    update: str = ""  # the id of the upload that made the version, if one did
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # that replace the checkpoint's


@dataclass(frozen=True)
class WeightLog:
    """One model's part of the store. Any call may block."""

    store: ByteStore
    scope: str
    part_bytes: int = 64 << 20  # of one value in the store

    def newest(self, known: LiveState) -> LiveState:
        """Returns the last state. It takes one read if that is still the `known` one."""
        number, step = known.number, 1
        while step:
            if self.store.read(self._state_key(number + step)) is None:
                step //= 2
            else:
                number, step = number + step, 2 * step
        if number == known.number:
            return known
        if not (record := self.store.read(self._state_key(number))):
            return self.newest(known)
        facts = json.loads(record)
        facts["version"] = WeightVersion(**facts["version"])
        facts["tensors"] = {name: StoredTensor(**x) for name, x in facts["tensors"].items()}
        return LiveState(**facts)

    def append(self, state: LiveState) -> bool:
        """Adds a state, unless another has taken its number. Returns whether it did."""
        record = json.dumps(asdict(state)).encode()
        if is_added := self.store.write(self._state_key(state.number), record, overwrite=False):
            # Its key stays, so that a slow writer cannot take that number again.
            self.store.write(self._state_key(state.number - 1), b"")
        return is_added

    def write(self, key: str, content: Any) -> None:
        """Stores a buffer of bytes, under a key of the form `update/name`."""
        view = memoryview(content)
        try:
            for start in range(0, len(view), self.part_bytes):
                self.store.write(f"{self.contents}{key}/{start}", view[start:][: self.part_bytes])
        except OSError as error:
            message = f"The weights were not updated: they cannot be stored ({error.strerror})."
            raise RequestError(message, status=503) from error

    def read(self, key: str, size: int) -> list[bytes] | None:
        """Returns the parts of what was stored, or None once a later version has freed it."""
        starts = range(0, size, self.part_bytes)
        parts = [self.store.read(f"{self.contents}{key}/{start}") for start in starts]
        return None if None in parts else list(filter(None, parts))

    @property
    def contents(self) -> str:
        """The prefix of the keys of all tensors and buckets."""
        return f"{self.scope}/contents/"

    def _state_key(self, number: int) -> str:
        return f"{self.scope}/states/{number}"


@dataclass(frozen=True)
class JobWeights:
    """The state that was the newest when a job was planned."""

    log: WeightLog
    state: int
    version: WeightVersion


@dataclass(frozen=True)
class Folder:
    path: str
    root: str | None  # which it may not leave
    param: str
    is_checkpoint = True


@dataclass(frozen=True)
class Buckets:
    """Uploaded safetensors. A name that comes again at once continues along the first axis."""

    sizes: dict[str, int]  # by their keys, in order
    is_checkpoint: bool  # whether a name that both have means the checkpoint's tensor


@dataclass(frozen=True)
class Broadcasts:
    """Tensors that a trainer sends over torch.distributed."""

    group: str
    tensors: list[tuple[str, str, list[int]]]  # name, dtype and shape


# A dictionary has torch's tensors by name, and stays within its process.
Source = Folder | Buckets | Broadcasts | dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """Check an update and store its tensors. It changes no weight."""

    log: WeightLog
    update: str
    source: Source
    config: dict[str, Any] | None = None  # with one, the tensors are a whole model's


@dataclass(frozen=True)
class Follow:
    """Take up the newest state."""

    log: WeightLog


@dataclass(frozen=True)
class FlushCache:
    """Forget all that is cached."""


@dataclass(frozen=True)
class JoinGroup:
    """Join a trainer's process group, with one member for each tensor-parallel rank."""

    group: str
    address: str
    port: int
    first_rank: int
    size: int
    backend: str
    timeout: float


@dataclass(frozen=True)
class LeaveGroup:
    group: str


WeightsCommand = Stage | Follow | FlushCache | JoinGroup | LeaveGroup


def update_error(reason: str, param: str | None = None) -> RequestError:
    return RequestError(f"The weights were not updated: {reason}.", param)


def weights_changed() -> RequestError:
    message = "The weights were updated while this request was scored; send it again."
    return RequestError(message, status=503, code=WEIGHTS_CHANGED)
