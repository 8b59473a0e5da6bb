"""The models of a comparison: what each name stands for, and loading one at a time."""

import gc
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from logprobe.errors import LogprobeError
from logprobe.transport.local import gc_disabled, local_options
from logprobe_workers.messages.errors import RequestError, StartupError
from logprobe_workers.messages.options import ModelOptions

if TYPE_CHECKING:
    from serve_app.in_process import ComparedEngine, ComparedTokenizer

__all__ = ["ComparedEngine", "ComparedModel", "ComparedTokenizer", "find_models"]

Value = TypeVar("Value")

_SHORTEST_WINDOW = 256  # so that the start-up comparison has its usual length
_FEWEST_SLOTS = 4096


@dataclass(frozen=True)
class ComparedModel:
    name: str  # as it was given
    options: ModelOptions  # of the model that holds the weights
    adapter_folder: str | None = None

    def load_tokenizer(self) -> "ComparedTokenizer":
        with self.naming_errors(), gc_disabled():
            from serve_app.in_process import ComparedTokenizer  # which imports torch

            return ComparedTokenizer(self.options)

    def fetch_weights(self) -> int:
        """Downloads the weights if need be, and returns their size in bytes."""
        from serve_app.in_process import fetch_weights

        with self.naming_errors():
            return fetch_weights(self.options, self.adapter_folder)

    def sized_for(self, longest: int, window: int) -> Self:
        """Returns the model with room for the text's `longest` window and little more. The pools
        then follow neither the model's own window nor the free memory, so two loads step alike."""
        length = min(window, max(longest, _SHORTEST_WINDOW))
        slots = self.options.cache_slots or max(length, _FEWEST_SLOTS)
        sizes = {"max_model_len": length, "cache_slots": slots}
        return replace(self, options=self.options.model_copy(update=sizes))

    def run(self, work: Callable[["ComparedEngine"], Value]) -> Value:
        """Loads the model, returns what `work` does with it, and frees it."""
        from serve_app.in_process import load_compared

        with self.naming_errors():
            engine = load_compared(self.options, self.adapter_folder)
            try:
                return work(engine)
            finally:
                engine.close()
                del engine
                gc.collect()  # a model's modules refer to each other

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (StartupError, RequestError) as error:
            is_named = repr(self.name) in str(error)
            raise LogprobeError(str(error) if is_named else f"{self.name}: {error}") from error


def find_models(names: list[str], options: dict[str, Any]) -> list[ComparedModel]:
    """Returns the base and then the others. An adapter goes on the base's weights; if the base is
    itself an adapter, those are of the model that its config names."""
    weights = _adapted_model(names[0]) if _is_adapter(names[0]) else names[0]
    return [
        ComparedModel(name, local_options(weights, options), os.path.expanduser(name))
        if _is_adapter(name)
        else ComparedModel(name, local_options(name, options))
        for name in names
    ]


def _is_adapter(name: str) -> bool:
    folder = Path(os.path.expanduser(name))
    return (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file()


def _adapted_model(folder: str) -> str:
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads(Path(os.path.expanduser(folder), "adapter_config.json").read_bytes())
        if isinstance(name := config["base_model_name_or_path"], str) and name:
            return name
    raise LogprobeError(f"The base {folder!r} is an adapter whose config names no model.")
