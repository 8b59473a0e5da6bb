"""Holds every replica to the model with which its application started.

The first replica to load a model pins its identity, and a later one that finds another refuses to
start.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from logprobe_workers.checkpoints.checkpoint import commit_of, fetch, fetch_tokenizer
from logprobe_workers.checkpoints.contents import read_contents, unchanged
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions

Loaded = TypeVar("Loaded")

# The pins, each named as a refusal names it. The last two hold the identities of the tokenizer and
# the engine, in which only what their names say can differ once the other pins agree.
COMMIT, FILES, WEIGHTS, WINDOW = "commit", "config or tokenizer", "weights", "window"
TOKENIZER, ENGINE = "chat template", "precision"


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

    def hold(self, found: dict[str, str]) -> str | None:
        """Pins each value in turn, and stops at a name that has another. Returns that name."""
        for name, value in found.items():
            if self.setdefault(name, value) != value:
                return name
        return None


def load_pinned(
    load: Callable[[ModelOptions], Loaded], options: ModelOptions, pins: Pins, *, weights: bool
) -> tuple[Loaded, dict[str, str]]:
    """Returns the result of `load`, and the pins of the files that it has read."""
    options = _at_commit(options, pins.get(COMMIT))
    path, code = fetch(options, weights=weights), options.trust_remote_code
    if (tokenizer := fetch_tokenizer(options)) is not None:  # its branch may move too
        options = options.model_copy(update={"tokenizer": str(tokenizer)})
    with unchanged(path, options.model, tokenizer, weights=weights, code=code):
        contents = read_contents(path, tokenizer, weights=weights, code=code)
        facts = {COMMIT: commit_of(path), FILES: contents.descriptions, WEIGHTS: contents.weights}
        found = {name: value for name, value in facts.items() if value is not None}
        for name, value in found.items():
            if pins.get(name) not in (None, value):
                raise _changed(options, name)
        loaded = load(_at_commit(options, found.get(COMMIT)))
    # Only now, or files that do not load would be pinned against those that mend them.
    pin(found, options, pins)
    return loaded, found


def pin(found: dict[str, str], options: ModelOptions, pins: Pins) -> None:
    if (name := pins.hold(found)) is not None:
        raise _changed(options, name)


def pin_window(fitting: int, options: ModelOptions, pins: Pins) -> int:
    """Returns the first replica's window, which all must serve. It depends on their memory."""
    pinned = int(pins.setdefault(WINDOW, str(fitting)))
    if fitting < pinned:
        raise StartupError(
            f"This replica of {options.model!r} has memory for a window of {fitting} tokens, and "
            f"the others serve {pinned}; set max_model_len to {fitting}."
        )
    return pinned


def _at_commit(options: ModelOptions, commit: str | None) -> ModelOptions:
    """The options with a commit as their revision, since a branch may move at any time."""
    return options.model_copy(update={"revision": commit}) if commit else options


def _changed(options: ModelOptions, what: str) -> StartupError:
    return StartupError(
        f"The {what} of {options.model!r} changed after the server started, so this replica would "
        "not answer as the others did. Undo the change, or restart the server to take it up."
    )
