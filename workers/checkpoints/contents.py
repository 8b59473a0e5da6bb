"""Digests of what a model's files hold. Their times and the folder's place play no part."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from logprobe_workers.machine import cache_folder
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.identity import digest_of

# Only what loading reads: results, notes and optimiser states may come and go beside it.
_DESCRIPTIONS = (
    *("config.json", "generation_config.json", "adapter_config.json", "tokenizer*.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab*.json", "vocab*.txt", "merges.txt"),
    *("*.model", "*.tiktoken", "tekken.json", "chat_template*", "additional_chat_templates/*"),
    *("quantize_config.json", "quant_config.json"),
    *("preprocessor_config.json", "processor_config.json"),
)
# transformers takes the first of these that is there.
WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_READERS = 8
_MEMOIZED_FROM_BYTES = 16 << 20  # a smaller file is quick to read again
# File times are coarse, so a file this young could be written again and keep its times.
_SETTLED_NANOSECONDS = 2 * 10**9


@dataclass(frozen=True)
class Contents:
    descriptions: str  # config, tokenizer, processor, chat templates and trusted code
    weights: str | None  # None if they were not asked for


def read_contents(
    path: Path, tokenizer: Path | None = None, *, weights: bool, code: bool
) -> Contents:
    """`path` is a model's folder or GGUF file, and `tokenizer` the folder of another tokenizer."""
    if path.is_file():
        from logprobe_workers.checkpoints.gguf.file import read_gguf  # slow to import

        descriptions = digest_of(*read_gguf(path).header_digests)
    else:
        descriptions = _digest_files(_description_files(path, code))
    if tokenizer is not None:
        descriptions = digest_of(descriptions, _digest_files(_description_files(tokenizer, code)))
    return Contents(descriptions, _digest_files(_weight_files(path)) if weights else None)


def weight_bytes(path: Path) -> int:
    """The size of the files that hold the model's weights."""
    return sum(file.stat().st_size for file in _weight_files(path).values())


@contextmanager
def unchanged(
    path: Path, model: str, tokenizer: Path | None = None, *, weights: bool, code: bool
) -> Iterator[None]:
    """Refuses a model whose files are written during the block, since what was loaded from them
    may then not be what their digests say."""

    def file_states() -> dict[Path, tuple[int, ...]]:
        groups = [_description_files(folder, code) for folder in (path, tokenizer) if folder]
        if weights or path.is_file():  # a GGUF holds its descriptions too
            groups.append(_weight_files(path))
        return {file: _state(file) for files in groups for file in files.values()}

    before = file_states()
    try:
        yield
    finally:  # a half-written file explains any failure better than its reader can
        if file_states() != before:
            raise StartupError(f"The files of {model!r} changed while they were loaded.")


def _description_files(folder: Path, code: bool) -> dict[str, Path]:
    patterns = (*_DESCRIPTIONS, "*.py") if code else _DESCRIPTIONS
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return dict(sorted((path.relative_to(folder).as_posix(), path) for path in paths))


def _weight_files(path: Path) -> dict[str, Path]:
    """The files by their names. A GGUF's are numbered, since its name plays no part."""
    if path.is_file():
        from logprobe_workers.checkpoints.gguf.file import part_paths  # slow to import

        return {str(at): part for at, part in enumerate(part_paths(path)) if part.is_file()}
    return {name: path / name for name in _weight_names(path)}


def first_weight_file(folder: Path) -> str | None:
    """The name of the file of weights that is loaded, or of their index."""
    if named := json.loads((folder / "config.json").read_bytes()).get("transformers_weights"):
        return str(named)
    by_autogptq = sorted(path.name for path in folder.glob("gptq_model-*.safetensors"))
    names = (*WEIGHT_FILES, *by_autogptq * (len(by_autogptq) == 1))
    return next((name for name in names if (folder / name).is_file()), None)


def _weight_names(folder: Path) -> list[str]:
    """The files that transformers loads, and no copy in another format that lies beside them."""
    names = {path.name for path in folder.glob("adapter_model.*")}
    # Loading says what is wrong with a config or an index that cannot be read.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        first = first_weight_file(folder) or WEIGHT_FILES[0]
        names.add(first)
        if first.endswith(".index.json"):
            shards = json.loads((folder / first).read_bytes())["weight_map"]
            names.update(map(os.fspath, shards.values()))
    return sorted(name for name in names if (folder / name).is_file())


def _state(path: Path) -> tuple[int, ...]:
    """The file's metadata that any write changes, with the change time last."""
    state = path.stat()
    return state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns


def _digest_files(files: dict[str, Path]) -> str:
    try:
        with ThreadPoolExecutor(_READERS) as readers:
            digests = readers.map(_digest_file, files.values())
            return digest_of(*zip(files, digests, strict=True))
    except OSError as error:
        raise StartupError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _digest_file(path: Path) -> str:
    """The file's SHA-256. That of a large file is kept on disk until the file is written again.

    The Hub's cache names a file by that digest too, but a model that is saved into a snapshot's
    folder is written through its links, under the old names."""
    state = _state(path)
    memo = cache_folder() / "digests" / digest_of(str(path.resolve()))
    with suppress(OSError, ValueError):
        known_state, known = json.loads(memo.read_bytes())
        if tuple(known_state) == state:
            return str(known)
    is_settled = time.time_ns() - state[-1] > _SETTLED_NANOSECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        is_large = file.tell() >= _MEMOIZED_FROM_BYTES
    if is_large and is_settled:
        with suppress(OSError):  # the home folder may be read-only
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(json.dumps([state, digest]))
    return digest
