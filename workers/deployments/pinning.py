"""Holds every replica to the files with which its application started.

The first replica to load a model pins a digest of its files, and a later one that finds other
files refuses to start. The digest is of contents, since copies on two nodes differ in their times.
"""

import hashlib
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from workers.checkpoint import commit_of, fetch
from workers.messages.errors import StartupError
from workers.messages.options import ModelOptions

Loaded = TypeVar("Loaded")

FILES, TEMPLATE, WINDOW = "files", "chat template", "window"
# Only what loading reads: results, notes and optimiser states may come and go beside it.
_WEIGHTS = ("*.safetensors", "*model*.bin")
_DESCRIPTIONS = (
    *("config.json", "generation_config.json", "adapter_config.json", "*.index.json"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt"),
    *("*.model", "*.tiktoken", "tekken.json", "chat_template*", "additional_chat_templates/*"),
)
_READERS = 8


class Store(Protocol):
    """The part of a dictionary that pins need. A server's store outlives its replicas."""

    def get(self, key: str, /) -> str | None: ...

    def setdefault(self, key: str, value: str, /) -> str: ...


@dataclass(frozen=True)
class Pins:
    store: Store = field(default_factory=dict[str, str])
    scope: str = ""  # one model in one build of the application

    def get(self, name: str) -> str | None:
        return self.store.get(f"{self.scope}/{name}")

    def setdefault(self, name: str, value: str) -> str:
        return self.store.setdefault(f"{self.scope}/{name}", value)


def load_pinned(
    load: Callable[[ModelOptions], Loaded], options: ModelOptions, pins: Pins
) -> tuple[Loaded, str]:
    """What `load` returns, and the pin of the files that it has read."""
    pinned = pins.get(FILES)
    options = _at_commit(options, (pinned or "").partition(":")[0])
    folder = fetch(options, weights=False)
    commit = _hub_commit(folder)
    patterns = _DESCRIPTIONS + (("*.py",) if options.trust_remote_code else ())
    patterns += () if commit else _WEIGHTS  # a commit stands for weights that may not be here yet
    before = _survey(folder, patterns)
    try:
        found = f"{commit}:{_digest(folder, sorted(before))}"
        if pinned not in (None, found):
            raise _changed(options, FILES)
        loaded = load(_at_commit(options, commit))
    finally:  # a half-written file explains any failure better than its reader can
        if _survey(folder, patterns) != before:
            raise StartupError(f"The files of {options.model!r} changed while they were loaded.")
    # Only now, or files that do not load would be pinned against those that mend them.
    if pins.setdefault(FILES, found) != found:
        raise _changed(options, FILES)
    return loaded, found


def pin_template(source: str | None, options: ModelOptions, pins: Pins) -> str:
    """`chat_template` may name a file outside the folder, which only tokenizers need to have."""
    found = hashlib.sha256(repr(source).encode()).hexdigest()
    if pins.setdefault(TEMPLATE, found) != found:
        raise _changed(options, TEMPLATE)
    return found


def pin_window(fitting: int, options: ModelOptions, pins: Pins) -> int:
    """Requests are checked against the first replica's window, which depends on its memory."""
    pinned = int(pins.setdefault(WINDOW, str(fitting)))
    if fitting < pinned:
        raise StartupError(
            f"This replica of {options.model!r} has memory for a window of {fitting} tokens, and "
            f"the others serve {pinned}; set max_model_len to {fitting}."
        )
    return pinned


def _hub_commit(folder: Path) -> str:
    commit = commit_of(folder) or ""
    return commit if re.fullmatch("[0-9a-f]{40}", commit) else ""


def _at_commit(options: ModelOptions, commit: str) -> ModelOptions:
    """A branch may move at any time."""
    return options.model_copy(update={"revision": commit}) if commit else options


def _survey(folder: Path, patterns: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    """By each file's name, what any write to it would change."""
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    states = {str(path.relative_to(folder)): path.stat() for path in paths}
    return {name: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states.items()}


def _digest(folder: Path, names: list[str]) -> str:
    def read(name: str) -> tuple[str, str]:
        with (folder / name).open("rb") as file:
            return name, hashlib.file_digest(file, "sha256").hexdigest()

    try:
        with ThreadPoolExecutor(_READERS) as readers:
            return hashlib.sha256(repr(list(readers.map(read, names))).encode()).hexdigest()
    except OSError as error:
        raise StartupError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _changed(options: ModelOptions, what: str) -> StartupError:
    return StartupError(
        f"The {what} of {options.model!r} changed after the server started, so this replica would "
        "not answer as the others did. Undo the change, or restart the server to take it up."
    )
