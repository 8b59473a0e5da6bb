"""Which quantised format a checkpoint is in, and whether it is one that is served."""

import copy
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from logprobe_workers.messages.errors import StartupError

_SERVED = ("fp8", "compressed-tensors", "mxfp4", "awq", "gptq")
_VERSIONS = {"awq": ("gemm",), "gptq": ("gptq", "gptq_v2")}  # the first is the default
_CONFIG_NAMES = ("quantization_config", "compression_config")
# Tools that describe their format beside the config, where transformers does not look.
_TOOL_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_TOOL_FILES |= {"hf_quant_config.json": "modelopt"}


def quantization_settings(config: Any, folder: Path) -> dict[str, Any]:
    """What the config says of the format, and beneath that what the tool's own file says."""
    parts = config, config.get_text_config()
    found = (getattr(part, name, None) for part in parts for name in _CONFIG_NAMES)
    settings = dict(next(filter(None, found), {}))
    for name, tool in _TOOL_FILES.items():
        if (folder / name).is_file() and (not settings or settings.get("quant_method") == tool):
            try:
                return {
                    "quant_method": tool,
                    **json.loads((folder / name).read_bytes()),
                    **settings,
                }
            except (OSError, ValueError, TypeError) as error:
                raise StartupError(f"Cannot read {folder / name} as a JSON object.") from error
    return settings


def format_version(settings: dict[str, Any]) -> str:
    """How an AWQ or GPTQ checkpoint lays out its tensors. Each tool has its own word for that."""
    method = settings["quant_method"]
    if settings.get("is_marlin_format"):
        return "marlin"
    if settings.get("backend") == "llm-awq":
        return "llm-awq"
    keys = (
        ("checkpoint_format", "format")
        if method == "gptq"
        else ("version", "checkpoint_format", "format")
    )
    return str(next(filter(None, map(settings.get, keys)), _VERSIONS[method][0])).lower()


def without_quantization(config: Any) -> Any:
    """A copy of a transformers configuration that describes the model once it is dequantised."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for name in _CONFIG_NAMES:
            vars(part).pop(name, None)
    return config


def served_quantization(config: Any, folder: Path, model: str) -> str | None:
    if not (settings := quantization_settings(config, folder)):
        return None
    method = settings.get("quant_method") or _guess_method(settings)
    if method not in _SERVED:
        raise StartupError(
            f"{model!r} is quantised with {method}; the formats that are served are "
            f"{', '.join(_SERVED)}."
        )
    if method == "compressed-tensors" and find_spec("compressed_tensors") is None:
        raise StartupError(
            f"{model!r} is quantised with compressed-tensors, which needs an extra: "
            "pip install 'logprobe[quantized]'."
        )
    if method in _VERSIONS:
        _check_version(settings, model)
    return str(method)


def _check_version(settings: dict[str, Any], model: str) -> None:
    method = settings["quant_method"]
    if (version := format_version(settings)) not in _VERSIONS[method]:
        raise StartupError(
            f"{model!r} is quantised with {method} in the version {version}; the versions that "
            f"are served are {', '.join(_VERSIONS[method])}."
        )
    # GPTQModel's: they change a layer's inputs or outputs, and its tensors do not show it.
    if name := next(filter(settings.get, ("rotation", "adapter")), None):
        raise StartupError(
            f"{model!r} is quantised with {method} and has {name} set, which is not supported."
        )


def _guess_method(settings: dict[str, Any]) -> str:
    if settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    return "MLX" if "group_size" in settings else "a method that its config does not name"
