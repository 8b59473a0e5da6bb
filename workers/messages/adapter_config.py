"""What a PEFT adapter's config says about its numbers."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, TypeGuard

from logprobe_workers.messages.layer_selection import LayerSelection, match_in_time, read_list

Patterns = tuple[tuple[str, Any], ...]  # regexes for the ends of paths; the first match counts


@dataclass(frozen=True)
class AdapterConfig:
    """The keys of `adapter_config.json`. Its methods raise `ValueError` for a bad pattern."""

    r: int
    lora_alpha: float
    use_rslora: bool = False
    selection: LayerSelection = field(default_factory=LayerSelection)
    rank_pattern: Patterns = ()
    alpha_pattern: Patterns = ()
    use_dora: bool = False
    modules_to_save: tuple[str, ...] = ()
    ensure_weight_tying: bool = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AdapterConfig":
        """Reads a config, or raises `ValueError`."""
        if not _is_rank(rank := config.get("r")):
            raise ValueError("`r` must be a whole number above 0")
        if not _is_alpha(alpha := config.get("lora_alpha")):
            raise ValueError("`lora_alpha` must be a number")
        return cls(
            rank,
            alpha,
            bool(config.get("use_rslora")),
            LayerSelection.from_config(config),
            _patterns(config, "rank_pattern", _is_rank, "whole numbers above 0"),
            _patterns(config, "alpha_pattern", _is_alpha, "numbers"),
            bool(config.get("use_dora")),
            tuple(sorted(set(read_list(config, "modules_to_save", str, "a name")))),
            bool(config.get("ensure_weight_tying")),
        )

    def to_json(self) -> str:
        """The text of a config that `from_config` reads as this one."""
        config = asdict(self)
        patterns = {key: dict(config[key]) for key in ("rank_pattern", "alpha_pattern")}
        return json.dumps(config | config["selection"] | patterns)

    @property
    def identity(self) -> str:
        """A text that differs between configs that give the same file other numbers."""
        facts: tuple[Any, ...] = self.r, self._scale(self.r, self.lora_alpha), self.selection
        is_plain = self == AdapterConfig(self.r, self.lora_alpha, self.use_rslora, self.selection)
        return repr(facts if is_plain else self)

    def rank_of(self, path: str) -> int:
        return int(_for_path(self.rank_pattern, path, "rank_pattern", self.r))

    def scale_of(self, path: str) -> float:
        alpha = _for_path(self.alpha_pattern, path, "alpha_pattern", self.lora_alpha)
        return self._scale(self.rank_of(path), alpha)

    def saves(self, path: str) -> bool:
        """Whether the layer is, or lies within, one of `modules_to_save`."""
        return any(f".{name}." in f".{path}." for name in self.modules_to_save)

    def _scale(self, rank: int, alpha: float) -> float:
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _is_rank(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 < value < 2**31


def _is_alpha(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < 1e30


def _patterns(
    config: dict[str, Any], key: str, is_valid: Callable[[Any], bool], meaning: str
) -> Patterns:
    patterns = config.get(key) or {}
    if not isinstance(patterns, dict) or not all(map(is_valid, patterns.values())):
        raise ValueError(f"`{key}` must map patterns to {meaning}")
    return tuple(patterns.items())


def _for_path(patterns: Patterns, path: str, key: str, default: Any) -> Any:
    for pattern, value in patterns:
        if match_in_time(rf"(.*\.)?({pattern})$", path, key):
            return value
    return default
