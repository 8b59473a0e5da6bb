"""Checks a whole update against the model, and stores its tensors. No weight changes here."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod

import torch
import xxhash
from torch import Tensor

from logprobe_workers.checkpoints.narrowing import narrowest
from logprobe_workers.checkpoints.trainer_files import read_buckets, read_config, read_folder
from logprobe_workers.engine.runners.live_weights import LiveWeights
from logprobe_workers.engine.updates.names import WeightNames
from logprobe_workers.engine.updates.trainer_groups import Received
from logprobe_workers.messages.weights import (
    Broadcasts,
    Buckets,
    Folder,
    Stage,
    StoredTensor,
    WeightLog,
    update_error,
)

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Stager:
    def __init__(
        self, weights: LiveWeights, names: WeightNames, receive: Callable[[Broadcasts], Received]
    ) -> None:
        self._weights, self._names, self._receive = weights, names, receive

    def stage(self, command: Stage) -> dict[str, StoredTensor]:
        """Returns what it has stored, by the parameters' names."""
        staged: dict[str, StoredTensor] = {}
        with ThreadPoolExecutor(1) as storing:  # one tensor is stored while the next is checked
            writes: list[Future[None]] = []
            for name, tensor, content in self._distinct(command):
                for write in writes:
                    write.result()
                staged[name], writes = (
                    tensor,
                    [storing.submit(command.log.write, tensor.key, content)],
                )
        if not writes:
            raise update_error("there is no tensor in the update")
        writes[0].result()
        source = command.source
        if config := read_config(source) if isinstance(source, Folder) else command.config:
            self._names.check_whole(config, staged)
        return staged

    def _distinct(self, command: Stage) -> Iterator[tuple[str, StoredTensor, memoryview]]:
        """Yields each checked parameter once, with its bytes."""
        source, digests = command.source, dict[str, str]()
        is_checkpoint = isinstance(source, Folder | Buckets) and source.is_checkpoint
        for name, given in self._names.parameters(self._read(command), is_checkpoint):
            tensor, first = self._checked(name, given), self._names.first_of(name)
            content = tensor.reshape(-1).view(torch.uint8).numpy().data
            dtype, key = _name_of(tensor.dtype), f"{command.update}/tensor-{len(digests)}"
            digest = f"{dtype}:{xxhash.xxh3_128_hexdigest(content)}"
            if first not in digests:
                digests[first] = digest
                yield (
                    first,
                    StoredTensor(key, len(content), dtype, [*tensor.shape], digest),
                    content,
                )
            elif digests[first] != digest:
                others = [other for other in self._names.tied_to(first) if other != name]
                twin = f"is tied to {others[0]!r} here, but comes" if others else "comes twice"
                raise update_error(f"{name!r} {twin} with other values")

    def _read(self, command: Stage) -> Iterable[tuple[str, Tensor]]:
        match command.source:
            case Folder() as folder:
                return read_folder(folder)
            case Buckets() as buckets:
                return read_buckets(buckets, command.log)
            case Broadcasts() as broadcasts:
                self._check_size(broadcasts)
                return self._receive(broadcasts)
            case tensors:
                return tensors.items()

    def _check_size(self, broadcasts: Broadcasts) -> None:
        """Bounds the memory that receiving takes. A checkpoint may have tensors that go unused."""
        room = 2 * sum(shape.numel() for shape in self._weights.shapes.values())
        for name, _, shape in broadcasts.tensors:
            if (room := room - prod(shape)) < 0:
                raise update_error(f"with {name[:200]!r} the update is larger than the model")

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        """The values in the narrowest type that holds them, which makes their digest unique."""
        if name not in self._weights.types:
            raise update_error(f"the model has no tensor {name!r}")
        held, shape = self._weights.types[name], self._weights.shapes[name]
        if tensor.shape != shape:
            raise update_error(f"{name!r} has the shape {[*tensor.shape]}, and needs {[*shape]}")
        if tensor.dtype not in (allowed := _FLOATS if held in _FLOATS else (held,)):
            wanted_types = " or ".join(map(_name_of, allowed))
            raise update_error(f"{name!r} is {_name_of(tensor.dtype)}, and must be {wanted_types}")
        tensor = tensor.detach().cpu().contiguous()
        if held not in _FLOATS or not tensor.numel():
            return tensor
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise update_error(f"{name!r} holds NaN or infinity")
        tensor = narrowest(tensor.flatten()).view(shape)
        is_narrower = held not in (torch.float32, tensor.dtype)
        if is_narrower and not tensor.to(held).float().equal(tensor.float()):
            raise update_error(
                f"{name!r} does not fit {_name_of(held)}; serve with --update-dtype float32"
            )
        return tensor


class FreedError(Exception):
    """A later version has taken the place of a stored tensor."""


def read_stored(
    log: WeightLog, tensors: list[tuple[list[str], StoredTensor]]
) -> Iterator[tuple[list[str], Tensor]]:
    """Yields stored tensors on the host, one at a time, each with its parameters' names."""
    for names, tensor in tensors:
        if (parts := log.read(tensor.key, tensor.size)) is None:
            raise FreedError
        with warnings.catch_warnings(action="ignore"):  # of bytes that are not writable
            pieces = [torch.frombuffer(part, dtype=getattr(torch, tensor.dtype)) for part in parts]
        if pieces:
            yield names, (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(tensor.shape)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
