"""A replica's side of updates: it stages one on any thread, and writes one on the engine's."""

from logprobe_workers.engine.runners.runner import ModelRunner
from logprobe_workers.engine.updates.names import WeightNames
from logprobe_workers.engine.updates.staging import FreedError, Stager, read_stored
from logprobe_workers.engine.updates.trainer_groups import GroupCommand, Received, TrainerGroups
from logprobe_workers.messages.weights import (
    Broadcasts,
    LiveState,
    Stage,
    StoredTensor,
    WeightLog,
    update_error,
)

Writes = list[tuple[list[str], StoredTensor]]  # each tensor with the parameters that take it


class Rank:
    """What each tensor-parallel rank does for itself."""

    def __init__(self, runner: ModelRunner, number: int = 0) -> None:
        self.runner, self.groups = runner, TrainerGroups(runner.backend.device, number)

    def write(self, log: WeightLog, writes: Writes) -> bool:
        """Returns whether it has written all. If not, a later version has freed some."""
        try:
            self.runner.write_weights(read_stored(log, writes))
        except FreedError:
            return False
        return True

    def run_in_group(self, command: GroupCommand) -> Received:
        return self.groups.run(command)


class Updater:
    def __init__(self, rank: Rank, names: WeightNames | None, obstacle: str | None) -> None:
        """A model with an `obstacle` refuses every update."""
        self.rank, self._names, self._obstacle = rank, names, obstacle
        self._written: dict[str, str] = {}  # the digests of the parameters that were replaced

    def stage(self, command: Stage) -> dict[str, StoredTensor] | None:
        """Returns what it has stored, or None if the tensors go to another replica's group."""
        source, weights = command.source, self.rank.runner.weights
        if isinstance(source, Broadcasts) and source.group not in self.rank.groups:
            return None
        self.check()
        assert weights is not None
        assert self._names is not None
        return Stager(weights, self._names, self.rank.run_in_group).stage(command)

    def check(self) -> None:
        if self._obstacle is not None:
            raise update_error(f"this model takes no updates, since {self._obstacle}")

    def write(self, log: WeightLog, state: LiveState) -> LiveState:
        """Writes the state's weights, or a later one's, and returns that state. No step may run
        meanwhile, or after an error."""
        assert self._names is not None
        while True:
            digests = {name: tensor.digest for name, tensor in state.tensors.items()}
            due = [name for name in digests if self._written.get(name) != digests[name]]
            self._written |= dict.fromkeys(due, "")
            if self.rank.write(log, [(self._names.tied_to(x), state.tensors[x]) for x in due]):
                self._written = digests
                return state
            if (later := log.newest(state)).version == state.version:
                raise RuntimeError("The store has lost tensors of the newest weights.")
            state = later
