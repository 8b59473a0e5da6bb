"""Which layers an adapter's config selects. PEFT ignores its file's tensors for any other."""

from dataclasses import dataclass
from typing import Any

import regex  # type: ignore[import-untyped]

_MATCH_SECONDS = 1
# From this many names on, PEFT may shorten a whole path before it looks at the layer's number.
_SHORTENED_NAMES = 20


@dataclass(frozen=True)
class LayerSelection:
    """The keys of `adapter_config.json`. A string is a regex, and a tuple holds ends of paths."""

    target_modules: str | tuple[str, ...] = "all-linear"
    exclude_modules: str | tuple[str, ...] = ()
    layers_to_transform: tuple[int, ...] = ()
    layers_pattern: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LayerSelection":
        """Reads a config, or raises `ValueError`. Sorts names, which PEFT writes in any order."""
        targets, excluded = _modules(config, "target_modules"), _modules(config, "exclude_modules")
        numbers = read_list(config, "layers_to_transform", int, "a layer's number")
        if not targets:  # PEFT would take the model family's defaults from a table of its own
            raise ValueError("`target_modules` must name the layers that it changes")
        if numbers and isinstance(targets, str):
            raise ValueError("`layers_to_transform` needs a list in `target_modules`")
        patterns = read_list(config, "layers_pattern", str, "a regex")
        return cls(targets, excluded, tuple(sorted(set(numbers))), patterns)

    @property
    def is_all_linear(self) -> bool:
        """Whether it has PEFT's word for all linear layers but the output head."""
        return isinstance(self.target_modules, str) and self.target_modules.lower() == "all-linear"

    def selects(self, path: str) -> bool:
        """Whether the layer is selected. Raises `ValueError` for an invalid or slow pattern."""
        targets = self.target_modules
        if _matches(self.exclude_modules, path, "exclude_modules"):
            return False
        if self.is_all_linear:
            return True
        if not _matches(targets, path, "target_modules"):
            return False
        if not self.layers_to_transform or self._layer_number(path) in self.layers_to_transform:
            return True
        if path in targets and len(targets) >= _SHORTENED_NAMES:
            raise ValueError(f"`target_modules` names {path}, and `layers_to_transform` omits it")
        return path in targets

    def _layer_number(self, path: str) -> int | None:
        prefixes = [rf"(?:^|.*?\.){name}" for name in self.layers_pattern] or [r".*?\.[^.]*"]
        for prefix in prefixes:
            if found := match_in_time(rf"{prefix}\.(?P<at>\d+)\.", path, "layers_pattern"):
                return None if found["at"] is None else int(found["at"])
        return None


def read_list(config: dict[str, Any], key: str, kind: type, meaning: str) -> tuple[Any, ...]:
    """Reads a key that holds one value of that kind, a list of them, or nothing."""
    value = config.get(key)
    items = [] if value in (None, "") else value if isinstance(value, list) else [value]
    if any(type(item) is not kind for item in items):
        raise ValueError(f"`{key}` must be {meaning} or a list of them")
    return tuple(items)


def _modules(config: dict[str, Any], key: str) -> str | tuple[str, ...]:
    names = read_list(config, key, str, "a name")
    return config[key] if names and isinstance(config[key], str) else tuple(sorted(set(names)))


def _matches(modules: str | tuple[str, ...], path: str, key: str) -> bool:
    if isinstance(modules, str):
        return bool(match_in_time(modules, path, key, regex.fullmatch))
    return any(f".{path}".endswith(f".{name}") for name in modules)


def match_in_time(pattern: str, path: str, key: str, how: Any = regex.match) -> Any:
    """Matches with a time limit. Python's `re` has none, and would block the engine's thread."""
    try:
        return how(pattern, path, timeout=_MATCH_SECONDS, concurrent=True)
    except (regex.error, TimeoutError, RecursionError) as error:
        raise ValueError(f"`{key}` cannot be matched ({error})") from error
