"""Sends a trainer's weights to a model: by reference within this process, or else in buckets."""

import asyncio
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from logprobe.aliases import Json
from logprobe.errors import InputError, LogprobeError
from logprobe.transport.connection import Connection
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.weights import Folder

BUCKET_BYTES = 32 << 20
_TRAINER_FILES = "logprobe_workers.checkpoints.trainer_files"

Tensors = dict[str, Any]


def read_weights(weights: Any) -> Tensors | Folder:
    """Returns a module's or a mapping's tensors by name, or the folder that a path names."""
    if isinstance(weights, str | os.PathLike):
        return Folder(str(Path(weights).absolute()), None, "weights")
    if hasattr(weights, "state_dict"):
        weights = _distinct(_unwrapped(weights).state_dict(keep_vars=True))
    elif isinstance(weights, Iterator):  # such as `named_parameters()`
        with suppress(TypeError, ValueError):
            weights = dict(weights)
    if not isinstance(weights, Mapping):
        raise InputError("`weights` must be a module, a mapping of names to tensors, or a folder.")
    for name, tensor in weights.items():
        if not (isinstance(name, str) and hasattr(tensor, "detach")):
            raise InputError(f"`weights[{name!r}]` is not a tensor of PyTorch's under a name.")
        if tensor.is_meta:
            raise InputError(f"`weights[{name!r}]` is on the meta device, and has no values.")
    if any(".lora_" in name for name in weights):
        raise InputError("`weights` has a LoRA adapter: merge it first, or load it as an adapter.")
    # `torch.compile` may have wrapped any layer.
    return {name.replace("_orig_mod.", ""): _whole(tensor) for name, tensor in weights.items()}


def config_of(weights: Any) -> Json | None:
    """Returns a transformers model's config, by which the server knows that it gets a whole one."""
    module = _unwrapped(weights) if hasattr(weights, "state_dict") else None
    if module is None or not hasattr(module, "save_pretrained"):
        return None
    return dict(json.loads(module.config.to_json_string(use_diff=False)))


async def send_weights(
    connection: Connection, source: Tensors | Folder, name: str | None, config: Json | None = None
) -> str:
    """Makes an update, and returns the name of its version."""
    if not connection.model.takes_updates:
        raise LogprobeError(
            "This model takes no updates. Load it with `weight_updates=True`, or serve it with "
            "--weight-updates."
        )
    try:
        if connection.update_in_process is not None:
            name, fingerprint = await connection.update_in_process(source, name, config)
        else:
            name, fingerprint = await _upload(connection, source, name, config)
    except RequestError as error:
        raise (InputError if error.status == 400 else LogprobeError)(error.message) from error
    connection.expect(fingerprint)
    return name


async def _upload(
    connection: Connection, source: Tensors | Folder, name: str | None, config: Json | None
) -> tuple[str, str]:
    if isinstance(source, Folder):
        config = import_module(_TRAINER_FILES).read_config(source)
    update, count, buckets = uuid.uuid4().hex, 0, _buckets(source)
    while (bucket := await asyncio.to_thread(next, buckets, None)) is not None:
        await connection.upload(f"/v1/weights/{update}/{count}", bucket)
        count += 1
    if not count:
        raise InputError("There is no tensor in `weights`.")
    fields = {"update": update, "buckets": count, "is_checkpoint": isinstance(source, Folder)}
    reply = await connection.post_across_versions(
        "/v1/weights", version=name, config=config, **fields
    )
    return reply["version"], reply["system_fingerprint"]


def _buckets(source: Tensors | Folder) -> Iterator[bytes]:
    """Yields safetensors files: small tensors together, and a large one's pieces each alone."""
    # Whoever has tensors has torch. Scoring with the client must not import it.
    save = import_module("safetensors.torch").save
    if isinstance(source, Folder):
        tensors = import_module(_TRAINER_FILES).read_folder(source)
    else:
        tensors = source.items()
    bucket: Tensors = {}
    size = 0
    for name, tensor in tensors:
        if tensor.nbytes > BUCKET_BYTES:
            for piece in tensor.split(max(1, BUCKET_BYTES // tensor[0].nbytes)):
                yield save({name: piece.cpu().contiguous()})
            continue
        if size + tensor.nbytes > BUCKET_BYTES:
            yield save(bucket)
            bucket, size = {}, 0
        # The library refuses tensors that share their memory, as tied ones do.
        storage = tensor.untyped_storage().data_ptr()
        is_shared = any(storage == x.untyped_storage().data_ptr() for x in bucket.values())
        bucket[name] = tensor.to("cpu", copy=is_shared).contiguous()
        size += tensor.nbytes
    if bucket:
        yield save(bucket)


def _unwrapped(module: Any) -> Any:
    """The model within what `torch.compile` and data parallelism wrap around it."""
    children = dict(module.named_children())
    if len(children) == 1 and children.keys() & {"_orig_mod", "module"}:
        return _unwrapped(*children.values())
    return module


def _distinct(tensors: Tensors) -> Tensors:
    """The tensors without those that are tied to an earlier one."""
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if first[id(tensor)] == name}


def _whole(tensor: Any) -> Any:
    """A tensor's values, gathered from all ranks if it is sharded."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()
