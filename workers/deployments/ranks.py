"""The ranks as Ray workers. The replica is rank 0: it alone schedules, and the others repeat each
of its forward passes on their own shards. They are its actors, so they end when it does."""

import gc
import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch import Tensor

from logprobe_workers.checkpoints.checkpoint import Checkpoint, open_checkpoint
from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.loop import Engine
from logprobe_workers.engine.pools import Pools
from logprobe_workers.engine.runners.runner import ModelRunner, Project
from logprobe_workers.engine.startup.cpu import configure_cpu
from logprobe_workers.engine.startup.hardware import Hardware, find_hardware
from logprobe_workers.engine.startup.loading import (
    LoadedModel,
    describe_model,
    fit_into_memory,
    start_engine,
)
from logprobe_workers.engine.startup.shard import (
    check_shardable,
    failure_reason,
    join_group,
    load_beside,
    load_shard,
    rank_died,
    share_draws,
)
from logprobe_workers.engine.updates.trainer_groups import GroupCommand, Received
from logprobe_workers.engine.updates.updater import Rank, Writes
from logprobe_workers.machine import is_alive, release_free_memory
from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.errors import StartupError, engine_stopped
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.messages.weights import WeightLog

logger = logging.getLogger(__name__)


class Follower:
    """A rank other than 0. After a failed step it exits, or the others would wait for ever."""

    def pid(self) -> int:
        return os.getpid()

    def load(self, rank: int, rendezvous: Path, path: Path, options: ModelOptions) -> str | None:
        """Loads this rank's shard, and returns the reason if that fails. The process lives on, or
        another rank would fail first, with a lost connection as its reason."""
        # Ray delivers a step's arrays read-only, and torch warns although they are only read.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        try:
            local = options.model_copy(update={"model": str(path)})  # the same files as rank 0
            checkpoint = open_checkpoint(local, weights=True)
            self._options, self._hardware = options, find_hardware(options)
            # Only rank 0 keeps a vision tower, whose features come with its feeds.
            self._runner = _load(rank, rendezvous, checkpoint, options, self._hardware).runner
            gc.collect()
            self._rank, self._for_trainer = Rank(self._runner, rank), ThreadPoolExecutor(1)
        except Exception as error:
            logger.exception("A tensor-parallel rank has failed to load.")
            return failure_reason(error)
        return None

    def free_bytes(self) -> int:
        return self._hardware.memory.free(self._options)

    def allocate(self, pools: Pools) -> None:
        self._runner.allocate(pools)
        release_free_memory()

    def load_adapter(self, number: int, adapter: Adapter) -> None:
        self._runner.adapters.load(number, adapter)

    def drop_adapter(self, number: int) -> None:
        self._runner.adapters.drop(number)

    def write_weights(self, log: WeightLog, writes: Writes) -> bool:
        return self._rank.write(log, writes)

    def run_in_group(self, command: GroupCommand) -> None:
        """Steps must not wait for a trainer. Rank 0 meets the same errors, and reports them."""
        self._for_trainer.submit(self._rank.run_in_group, command)

    def forward(self, feed: Feed) -> None:
        try:
            with torch.inference_mode():
                share_draws(self._runner, feed)
                self._runner.forward(feed)
        except Exception:
            logger.exception("A tensor-parallel rank has failed.")
            os._exit(1)


class _FirstRank(Rank):
    """Rank 0's part in updates, which it has the other ranks repeat."""

    def __init__(self, runner: ModelRunner, broadcast: Callable[..., list[Any]]) -> None:
        super().__init__(runner)
        self._broadcast = broadcast

    def write(self, log: WeightLog, writes: Writes) -> bool:
        others = self._broadcast("write_weights", log, writes)
        return all([super().write(log, writes), *ray.get(others)])

    def run_in_group(self, command: GroupCommand) -> Received:
        self._broadcast("run_in_group", command)
        return super().run_in_group(command)


class ShardedRunner:
    """Rank 0's runner, which has the other ranks repeat each of its calls."""

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware) -> None:
        size = options.tensor_parallel_size
        self._followers = [_start_follower(rank, hardware.is_gpu) for rank in range(1, size)]
        # All ranks are on one node, where looking at a process is quicker than asking a busy one.
        self._processes = [psutil.Process(pid) for pid in ray.get(self._broadcast("pid"))]
        self._folder = tempfile.TemporaryDirectory(prefix="logprobe-ranks-")
        model = self._load_all(checkpoint, options, hardware)
        self._runner = runner = model.runner
        self._failure: str | None = None
        others, own = ray.get(self._broadcast("free_bytes")), hardware.memory
        poorest = replace(own, free=lambda options: min(own.free(options), *others))
        pools = fit_into_memory(model, checkpoint, options, replace(hardware, memory=poorest))
        self.tower = model.tower
        ray.get(self._broadcast("allocate", pools))
        runner.allocate(pools)
        runner.reason += f"; split over {size} ranks"
        self.rank = _FirstRank(runner, self._broadcast)
        self.info = describe_model(model, checkpoint, size)
        self.backend, self.table, self.vocab_size = runner.backend, runner.table, runner.vocab_size
        self.pools, self.traits, self.recomputed_tokens = (
            pools,
            runner.traits,
            runner.recomputed_tokens,
        )

    def forward(self, feed: Feed) -> Tensor | None:
        if self._failure is None:
            try:
                passes = self._broadcast("forward", feed)
                share_draws(self._runner, feed)
                finite = self._runner.forward(feed)
                ray.get(passes)
                self.recomputed_tokens = self._runner.recomputed_tokens
                return finite
            except Exception as error:
                # The ranks may now wait at different collectives, so no step can be tried again.
                logger.exception("A tensor-parallel step failed.")
                self._failure = f"A tensor-parallel step failed ({type(error).__name__})."
        raise engine_stopped()

    def logits(self, slots: Tensor, adapters: Ids | None = None) -> Tensor:
        return self._runner.logits(slots, adapters)

    def hidden_states(self, slots: Tensor) -> Tensor:
        return self._runner.hidden_states(slots)

    def routed_experts(self, slots: Tensor) -> Tensor:
        return self._runner.routed_experts(slots)

    def output_head(self, adapter: int = 0) -> Project:
        return self._runner.output_head(adapter)

    def load(self, number: int, adapter: Adapter) -> None:
        """Loads an adapter on rank 0 first, so that an unusable one costs the others no step."""
        self._runner.adapters.load(number, adapter)
        try:
            ray.get(self._broadcast("load_adapter", number, adapter))
        except RayTaskError as error:
            raise error.cause from error
        except RayActorError as error:
            raise engine_stopped() from error

    def drop(self, number: int) -> None:
        self._runner.adapters.drop(number)
        self._broadcast("drop_adapter", number)

    def check_health(self) -> None:
        if (rank := self._dead_rank()) is not None:
            raise RuntimeError(f"Tensor-parallel rank {rank} has died.")
        if self._failure is not None:
            raise RuntimeError(self._failure)

    def _load_all(
        self, checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware
    ) -> LoadedModel:
        rendezvous = Path(self._folder.name) / "store"
        others = [
            follower.load.remote(rank, rendezvous, checkpoint.path, options).future()
            for rank, follower in enumerate(self._followers, 1)
        ]
        try:
            load = partial(_load, 0, rendezvous, checkpoint, options, hardware)
            return load_beside(load, others)
        except Exception as error:
            dead = self._dead_rank()  # its peers lose their connections before Ray notices
            for follower in self._followers:
                ray.kill(follower)
            if dead is not None:
                raise rank_died(dead) from error
            raise

    def _dead_rank(self) -> int | None:
        ranks = enumerate(self._processes, 1)
        return next((rank for rank, process in ranks if not is_alive(process)), None)

    def _broadcast(self, method: str, *arguments: object) -> list[Any]:
        return [getattr(follower, method).remote(*arguments) for follower in self._followers]


class ShardedEngine(Engine):
    def __init__(self, runner: ShardedRunner, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = runner

    def check_health(self, longest_step: float) -> None:
        self._ranks.check_health()
        super().check_health(longest_step)


def load_engine(options: ModelOptions) -> Engine:
    checkpoint = open_checkpoint(options, weights=True)
    hardware = find_hardware(options)
    check_shardable(checkpoint, options, hardware)
    runner = ShardedRunner(checkpoint, options, hardware)
    create = partial(ShardedEngine, runner)
    return start_engine(
        runner, runner.tower, runner, runner.rank, runner.info, checkpoint, options, create
    )


def _start_follower(rank: int, on_gpu: bool) -> Any:
    if (group := ray.util.get_current_placement_group()) is None:
        raise StartupError("A tensor-parallel replica needs its placement group; none was set.")
    bundle = PlacementGroupSchedulingStrategy(group, rank)
    actor = ray.remote(Follower).options(
        num_cpus=0, num_gpus=int(on_gpu), scheduling_strategy=bundle
    )
    return actor.remote()


def _load(
    rank: int,
    rendezvous: Path,
    checkpoint: Checkpoint,
    options: ModelOptions,
    hardware: Hardware,
) -> LoadedModel:
    configure_cpu(options.threads)
    torch.set_num_threads(max(1, torch.get_num_threads() // options.tensor_parallel_size))
    join_group(rank, rendezvous, options, hardware)
    return load_shard(checkpoint, options, hardware)
