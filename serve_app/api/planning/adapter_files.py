"""Reads a PEFT folder, and refuses a kind of adapter that cannot be served."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logprobe_workers.messages.adapter_config import AdapterConfig
from logprobe_workers.messages.adapters import adapter_error
from logprobe_workers.messages.errors import RequestError

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_LARGEST_FILE = 8 << 30  # an 8B model's embedding and head take over 4 GiB in float32
# Any other key must be unset, so that a later PEFT's variants are refused too.
_UNDERSTOOD = frozenset(
    {
        *("r", "lora_alpha", "use_rslora", "task_type", "auto_mapping", "peft_version"),
        *("base_model_name_or_path", "revision", "inference_mode", "lora_dropout"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("rank_pattern", "alpha_pattern", "use_dora", "modules_to_save"),
        *("fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
        *("ensure_weight_tying", "runtime_config", "corda_config", "astra_config"),
    }
)
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others also change the base weights, unless PEFT converted the adapter as it saved it.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


@dataclass(frozen=True)
class AdapterFiles:
    config: AdapterConfig
    weights: bytes


def read_adapter(path: str, root: str | None = None) -> AdapterFiles:
    """Reads an adapter's folder. With a `root`, the path starts there and may not leave it."""
    try:
        config, weights = (
            _read(Path(root or "", path, name), root) for name in (_CONFIG, _WEIGHTS)
        )
        settings = json.loads(config)
    except OSError as error:
        raise adapter_error(f"its files cannot be read ({error.strerror})") from error
    except (ValueError, RecursionError) as error:
        raise adapter_error(f"{_CONFIG} cannot be read ({error})") from error
    _refuse_variants(settings)
    try:
        return AdapterFiles(AdapterConfig.from_config(settings), weights)
    except ValueError as error:
        raise adapter_error(str(error)) from error


def _read(path: Path, root: str | None) -> bytes:
    real = Path(os.path.realpath(path))
    if root is not None and not real.is_relative_to(os.path.realpath(root)):
        raise RequestError("`lora_path` leads outside the root folder for adapters.", "lora_path")
    if not real.is_file():
        raise adapter_error(f"there is no {path.name} in its folder")
    if real.stat().st_size > _LARGEST_FILE:
        raise adapter_error(f"{path.name} is larger than {_LARGEST_FILE >> 30} GiB")
    return real.read_bytes()


def _refuse_variants(settings: Any) -> None:
    if not isinstance(settings, dict):
        raise adapter_error(f"{_CONFIG} holds no JSON object")
    for name, value in settings.items():
        if value and name not in _UNDERSTOOD and value not in _ALLOWED_VALUES.get(name, ()):
            raise adapter_error(f"`{name[:64]}` of {json.dumps(value)[:100]} is not supported")
