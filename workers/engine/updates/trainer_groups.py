"""Receives tensors from a trainer over torch.distributed, as SGLang does.

The groups stay out of torch's table of process groups, which belongs to the tensor-parallel ranks.
"""

import socket
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.weights import Broadcasts, JoinGroup, LeaveGroup, update_error

distributed: Any = torch.distributed  # its classes are not annotated

GroupCommand = JoinGroup | LeaveGroup | Broadcasts
Received = list[tuple[str, Tensor]]


class TrainerGroups:
    """One rank's memberships. Any of its calls may wait for the trainer."""

    def __init__(self, device: torch.device, rank: int = 0) -> None:
        self._device, self._rank = device, rank
        self._groups: dict[str, tuple[Any, torch.device]] = {}

    def __contains__(self, group: str) -> bool:
        return group in self._groups

    def run(self, command: GroupCommand) -> Received:
        """Returns the tensors that it has received. Ranks other than 0 keep none."""
        if isinstance(command, Broadcasts):
            return self._receive(command)
        self._leave(command.group)
        if isinstance(command, JoinGroup):
            self._join(command)
        return []

    def _join(self, command: JoinGroup) -> None:
        if command.backend == "nccl" and self._device.type != "cuda":
            raise RequestError('This model is on a CPU, so `backend` must be "gloo".', "backend")
        device = self._device if command.backend == "nccl" else torch.device("cpu")
        place = command.first_rank + self._rank, command.size
        timeout = timedelta(seconds=command.timeout)
        try:
            store = distributed.TCPStore(
                command.address, command.port, command.size, False, timeout
            )
            # The trainer's `init_custom_process_group` and torch itself add these prefixes.
            for prefix in (command.group, f"{command.group}/", f"{device.type}/"):
                store = distributed.PrefixStore(prefix, store)
            if command.backend == "nccl":
                kind, options = distributed.ProcessGroupNCCL, distributed.ProcessGroupNCCL.Options()
            else:
                kind, options = (
                    distributed.ProcessGroupGloo,
                    distributed.ProcessGroupGloo._Options(),
                )
                options._devices = [kind.create_device(hostname=_own_address(command))]
            options._timeout = timeout
            self._groups[command.group] = kind(store, *place, options), device
        except (RuntimeError, OSError) as error:
            reason = str(error).partition("\n")[0][:200]
            raise RequestError(f"The trainer's group cannot be joined: {reason}") from error

    def _leave(self, name: str) -> None:
        if (member := self._groups.pop(name, None)) is not None:
            member[0].abort()

    def _receive(self, broadcasts: Broadcasts) -> Received:
        """Receives all before any is checked, or a refusal would leave the trainer waiting."""
        (group, device), received = self._groups[broadcasts.group], []
        for name, dtype, shape in broadcasts.tensors:
            try:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
                group.broadcast(tensor, 0).wait()
                received += [] if self._rank else [(name, tensor.cpu())]
            except RuntimeError as error:
                self._leave(broadcasts.group)
                reason = f"{name[:200]!r} did not arrive, and the trainer's group is closed"
                raise update_error(reason) from error
        return received


def _own_address(command: JoinGroup) -> str:
    """The address by which this machine reaches the trainer. Gloo then listens on no other."""
    family, kind, _, _, trainer = socket.getaddrinfo(
        command.address, command.port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(trainer)  # which sends nothing
        return str(probe.getsockname()[0])
