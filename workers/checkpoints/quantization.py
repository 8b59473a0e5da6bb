"""Which quantised format a checkpoint is in, and whether it is one that is served."""

import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from logprobe_workers.messages.errors import StartupError

_SERVED = ("fp8", "compressed-tensors", "mxfp4")
_CONFIG_NAMES = ("quantization_config", "compression_config")
# Tools that describe their format beside the config, where transformers does not look.
_TOOL_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}


def quantization_config(config: Any) -> dict[str, Any]:
    for part in (config, config.get_text_config()):
        for name in _CONFIG_NAMES:
            if found := getattr(part, name, None):
                return dict(found)
    return {}


def without_quantization(config: Any) -> Any:
    """A copy of a transformers configuration that describes the model once it is dequantised."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for name in _CONFIG_NAMES:
            vars(part).pop(name, None)
    return config


def served_quantization(config: Any, folder: Path, model: str) -> str | None:
    if settings := quantization_config(config):
        method = settings.get("quant_method") or _guess_method(settings)
    else:
        method = next(
            (tool for name, tool in _TOOL_FILES.items() if (folder / name).exists()), None
        )
    if method is None:
        return None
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
    return str(method)


def _guess_method(settings: dict[str, Any]) -> str:
    if settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    return "MLX" if "group_size" in settings else "a method that its config does not name"
