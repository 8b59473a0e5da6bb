"""One rank's part of a model, sharded by transformers' own plan. Nothing here knows Ray."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor, Shard
from transformers.distributed.configuration_utils import DistributedConfig

from logprobe_workers.checkpoints.checkpoint import Checkpoint
from logprobe_workers.checkpoints.packing.tensor import PackedTensor
from logprobe_workers.engine.batch import LAST_DRAWN, Feed
from logprobe_workers.engine.core import is_out_of_memory
from logprobe_workers.engine.runners.runner import ModelRunner
from logprobe_workers.engine.startup.failures import one_line
from logprobe_workers.engine.startup.hardware import Hardware
from logprobe_workers.engine.startup.loading import LoadedModel, load_whole
from logprobe_workers.engine.startup.weights import load_model, widening
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions

_TIMEOUT = timedelta(minutes=30)  # for the slowest rank to read its weights


def check_shardable(checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware) -> None:
    config, size = checkpoint.config.get_text_config(), options.tensor_parallel_size
    if not config.base_model_tp_plan:
        raise StartupError(
            f"transformers has no tensor-parallel plan for {options.model!r} "
            f"({config.model_type}); set tensor_parallel_size to 1."
        )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % size:
        raise StartupError(
            f"tensor_parallel_size is {size}, which does not divide the {heads} key-value heads "
            f"of {options.model!r}."
        )
    if not hardware.is_gpu and torch.cuda.is_available():
        raise StartupError(
            "transformers shards onto any GPU that it sees; to split a model over CPU processes, "
            "set CUDA_VISIBLE_DEVICES to nothing."
        )


def join_group(rank: int, store_path: Path, options: ModelOptions, hardware: Hardware) -> None:
    """Joins the process group through a file and over loopback, so no port faces the network."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=f"={loopback}",
        NCCL_IB_DISABLE="1",
        LOCAL_RANK="0",  # transformers takes it for the GPU's index, and each rank sees only one
    )
    size = options.tensor_parallel_size
    store = distributed.FileStore(str(store_path), size)  # type: ignore[attr-defined]
    distributed.init_process_group(
        hardware.collectives,
        store=store,
        rank=rank,
        world_size=size,
        timeout=_TIMEOUT,
        device_id=hardware.backend.device if hardware.is_gpu else None,
    )


def load_shard(checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware) -> LoadedModel:
    """Returns this rank's model. All ranks must call this, and then its runner's `forward`,
    together. The pool holds this rank's heads. `logits` and the tower need no other rank."""

    def agree(error: Exception | None) -> bool:
        if error is not None and is_out_of_memory(error):
            raise error  # the others may be waiting in a layer's collective, and would never vote
        verdict = torch.tensor(int(error is None), device=hardware.backend.device)
        distributed.all_reduce(verdict, distributed.ReduceOp.MIN)
        return bool(verdict)

    # Experts have a plan of their own. Without it each rank would hold them all.
    has_experts = getattr(checkpoint.config.get_text_config(), "base_model_ep_plan", None)
    size = options.tensor_parallel_size
    sharding = DistributedConfig(tp_size=size, ep_size=size if has_experts else None)

    def load(checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware) -> Any:
        _gather_head(model := load_model(checkpoint, options, hardware, sharding))
        notes: list[str | None] = [None] * size  # a cut may fit a block on some ranks only
        distributed.all_gather_object(notes, widening(model))
        said = (f"on rank {rank}, {note}" for rank, note in enumerate(notes) if note)
        model.widening_note = next(said, None)
        return model

    # A graph would have to hold the collectives between layers.
    return load_whole(checkpoint, options, replace(hardware.without("graphs"), agree=agree), load)


def load_beside(
    load_first: Callable[[], LoadedModel], others: Sequence[Future[str | None]]
) -> LoadedModel:
    """Loads rank 0, and raises as soon as any rank has failed. The future of each other rank holds
    None once it has loaded, or its `failure_reason`, or an exception if its process died."""
    loaded: Future[Any] = Future()

    def load() -> None:
        try:
            loaded.set_result(load_first())
        except BaseException as error:
            loaded.set_exception(error)

    # Nothing interrupts a collective that waits for a failed rank, so its thread is left behind.
    threading.Thread(target=load, daemon=True).start()
    for future in as_completed([loaded, *others]):
        if future is loaded:
            future.result()
        elif future.exception() is not None:
            raise rank_died(others.index(future) + 1)
        elif (reason := future.result()) is not None:
            raise StartupError(f"Tensor-parallel rank {others.index(future) + 1} failed. {reason}")
    model: LoadedModel = loaded.result()
    return model


def failure_reason(error: Exception) -> str:
    return str(error) if isinstance(error, StartupError) else f"{one_line(error)}."


def rank_died(rank: int) -> StartupError:
    return StartupError(
        f"The process of tensor-parallel rank {rank} died while loading; it may have run out of "
        "memory."
    )


def share_draws(runner: ModelRunner, feed: Feed) -> None:
    """Broadcasts the last sampled tokens, which only rank 0 has. All call it before `forward`."""
    if (feed.tokens == LAST_DRAWN).any():
        distributed.broadcast(runner.table.last_drawn, 0)


def _gather_head(model: Any) -> None:
    """Gives each rank the whole output head, so that no logits cross between the ranks."""
    head = model.get_output_embeddings()
    whole = nn.Linear(head.in_features, head.out_features, head.bias is not None, device="meta")
    for name, parameter in head.named_parameters():
        values = _gathered(parameter) if isinstance(parameter, DTensor) else parameter
        setattr(whole, name, nn.Parameter(values.detach(), requires_grad=False))
    model.set_output_embeddings(whole)


def _gathered(shard: DTensor) -> Tensor:
    """The whole tensor. Packed rows stay packed."""
    local = shard.to_local()
    if not isinstance(local, PackedTensor) or shard.placements != (Shard(0),):
        return shard.full_tensor()

    def gather(rows: Tensor) -> Tensor:
        whole = torch.empty(len(shard), *rows.shape[1:], device="meta")
        mesh, placements = shard.device_mesh, shard.placements
        part = DTensor.from_local(rows, mesh, placements, shape=whole.shape, stride=whole.stride())
        return part.full_tensor()

    return PackedTensor(local.weights.map(gather))
