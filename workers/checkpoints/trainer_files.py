"""Reads an update's tensors, one at a time, from a folder or from uploaded buckets."""

import json
import os
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from logprobe_workers.checkpoints.contents import unchanged
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.weights import Buckets, Folder, WeightLog, update_error

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_CONFIG = "config.json"


def read_folder(folder: Folder) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors that `save_pretrained` has written, or those of all safetensors files."""
    try:
        path = _inside(Path(folder.root or "", folder.path), folder)
        with unchanged(path, folder.path, weights=True, code=False):
            for file, listed in _files(path, folder).items():
                yield from _read_file(_inside(path / file, folder), listed, folder)
    except StartupError as error:
        raise update_error("the folder was written while it was read", folder.param) from error
    except OSError as error:
        reason = f"the folder cannot be read ({error.strerror or 'a file is missing'})"
        raise update_error(reason, folder.param) from error


def read_config(folder: Folder) -> dict[str, Any] | None:
    """Returns the folder's config.json, if it has one."""
    try:
        if not (file := _inside(Path(folder.root or "", folder.path, _CONFIG), folder)).is_file():
            return None
        # Infinity as transformers now writes it, which strict JSON can carry.
        return dict(json.loads(file.read_bytes(), parse_constant=lambda x: {"__float__": x}))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise update_error(f"{_CONFIG} cannot be read", folder.param) from error


def read_buckets(buckets: Buckets, log: WeightLog) -> Iterator[tuple[str, Tensor]]:
    for name, group in groupby(_pieces(buckets, log), itemgetter(0)):
        first, *rest = (piece for _, piece in group)
        if rest and not (first.ndim and all(_continues(first, piece) for piece in rest)):
            raise update_error(f"the pieces of {name[:200]!r} do not fit together")
        yield name, torch.cat([first, *rest]) if rest else first


def _inside(path: Path, folder: Folder) -> Path:
    if "\0" in str(path):
        raise update_error("there is no such folder", folder.param)
    real = Path(os.path.realpath(path))
    if folder.root is not None and not real.is_relative_to(os.path.realpath(folder.root)):
        raise update_error(f"`{folder.param}` leads outside --weights-root", folder.param)
    return real


def _files(path: Path, folder: Folder) -> dict[str, set[str]]:
    """The files to read, each with the names that an index says it has."""
    if not path.is_dir():
        raise update_error(f"there is no folder {folder.path[:200]!r}", folder.param)
    if (path / _WHOLE).is_file():
        return {_WHOLE: set()}
    files: dict[str, set[str]] = {}
    if (path / _INDEX).is_file():
        try:
            index = json.loads(_inside(path / _INDEX, folder).read_bytes())
            for name, file in index["weight_map"].items():
                files.setdefault(os.fspath(file), set()).add(name)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise update_error(f"{_INDEX} cannot be read", folder.param) from error
        return files
    if not (names := sorted(file.name for file in path.glob("*.safetensors"))):
        raise update_error("the folder has no safetensors file", folder.param)
    if any("-of-" in name for name in names):  # the index is written last
        raise update_error(f"the folder has shards, and no {_INDEX}", folder.param)
    if any(name.startswith("adapter_model") for name in names):
        raise update_error("the folder holds an adapter; load it as one", folder.param)
    return {name: set() for name in names}


def _read_file(path: Path, listed: set[str], folder: Folder) -> Iterator[tuple[str, Tensor]]:
    if not path.is_file():
        reason = f"{path.name} is missing" + (f", and with it {min(listed)!r}" if listed else "")
        raise update_error(reason, folder.param)
    try:
        # A mapped file that a trainer overwrites would change checked values, or end the process.
        with safe_open(path, "pt", backend="pread") as file:
            names = file.offset_keys()
            if missing := listed.difference(names):
                raise update_error(f"{path.name} lacks {min(missing)!r}", folder.param)
            yield from ((name, file.get_tensor(name)) for name in names)
    except SafetensorError as error:
        raise update_error(f"{path.name} cannot be read ({error})", folder.param) from error


def _pieces(buckets: Buckets, log: WeightLog) -> Iterator[tuple[str, Tensor]]:
    for number, (key, size) in enumerate(buckets.sizes.items()):
        try:
            tensors = safetensors.torch.load(b"".join(log.read(key, size) or ()))
        except (SafetensorError, KeyError) as error:
            raise update_error(f"bucket {number} is not in the safetensors format") from error
        yield from sorted(tensors.items(), key=itemgetter(0))


def _continues(first: Tensor, piece: Tensor) -> bool:
    return (piece.dtype, piece.ndim, piece.shape[1:]) == (first.dtype, first.ndim, first.shape[1:])
