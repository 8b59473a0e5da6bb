"""Turns a GGUF's RoPE keys and tensors into transformers' `rope_parameters`."""

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from logprobe_workers.checkpoints.gguf.header import StoredTensor
from logprobe_workers.checkpoints.gguf.metadata import Metadata


def rope_parameters(keys: Metadata, scalings: tuple[str, ...], truncate: bool) -> dict[str, Any]:
    """The base and the scaling, which must be one of `scalings`. `truncate` is whether YaRN
    rounds the ends of its ramp, if the file does not say."""
    plain = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", float, 1e4)}
    factor = keys.get("rope.scaling.factor", float, 0.0) or 1.0
    kind = keys.get("rope.scaling.type", str, "linear")
    window = original_window(keys)
    keys.ignore("rope.scaling.finetuned")  # llama.cpp only prints it
    if kind == "none" or (kind == "linear" and factor == 1):
        return plain
    if kind not in scalings:
        raise keys.unserved("rope.scaling.type")
    if factor < 1:
        raise keys.unserved("rope.scaling.factor")
    scaled = plain | {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return scaled
    return scaled | {
        "original_max_position_embeddings": window,
        "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", float, 32.0),
        "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", float, 1.0),
        "truncate": keys.get("rope.scaling.yarn_truncate", bool, truncate),
    }


def original_window(keys: Metadata) -> int:
    window = keys.positive("context_length", int)
    return keys.positive("rope.scaling.original_context_length", int, window)


def with_factors(
    plain: dict[str, Any], short: list[float], long: list[float], switch: int, scale: float
) -> dict[str, Any]:
    """Parameters that divide each frequency by a factor: by a long one in a sequence of more than
    `switch` tokens. Cosines and sines are multiplied by `scale`."""
    return plain | {
        **{"rope_type": "longrope", "short_factor": short, "long_factor": long, "factor": 1.0},
        **{"original_max_position_embeddings": switch, "attention_factor": scale},
    }


def take_factors(
    tensors: dict[str, StoredTensor], name: str, count: int, keys: Metadata
) -> list[float]:
    """Removes a tensor of factors from `tensors`, and returns its values."""
    tensor = tensors.pop(name, None)
    if tensor is not None and (tensor.type, tensor.shape) == (GGMLQuantizationType.F32, (count,)):
        factors = tensor.read().view(np.float32)
        if (np.isfinite(factors) & (factors > 0)).all():
            return [float(factor) for factor in factors]
    raise keys.refusal(f"its {name} must be {count} positive numbers in F32")
