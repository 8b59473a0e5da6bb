"""All that a GGUF's header says of its model, checked before any weight is read."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType, dequantize

from logprobe_workers.checkpoints.gguf.architectures import read_settings
from logprobe_workers.checkpoints.gguf.file import read_gguf
from logprobe_workers.checkpoints.gguf.metadata import Metadata
from logprobe_workers.checkpoints.gguf.vocabulary import find_pre_tokenizer
from logprobe_workers.checkpoints.gguf.weights import FLOAT_TYPES, GgufWeight, plan_weights

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# What changes a model's numbers, although llama.cpp's converter does not write it.
_UNRECORDED = (
    *("sliding_window", "use_sliding_window", "layer_types", "query_pre_attn_scalar"),
    *("norm_topk_prob", "hidden_act", "hidden_activation", "swiglu_alpha", "swiglu_limit"),
)


@dataclass(frozen=True)
class GgufModel:
    metadata: Metadata
    settings: dict[str, Any]  # of a transformers configuration
    weights: list[GgufWeight]
    quantization: str | None  # as in "Q4_K_M"; None if all weights are plain floats

    def config(self, original: Any = None) -> Any:
        """The transformers configuration. If `original` is that of a model of the same family and
        size, it gives what a GGUF does not record."""
        from transformers import AutoConfig  # slow to import

        settings = dict(self.settings)
        family = getattr(original, "model_type", "")
        is_kin = settings["model_type"] == {"mistral": "llama"}.get(family, family)
        if is_kin and all(getattr(original, name) == settings[name] for name in _SIZES):
            known = [name for name in _UNRECORDED if hasattr(original, name)]
            settings |= {name: getattr(original, name) for name in ("model_type", *known)}
        try:
            return AutoConfig.for_model(**settings)
        except Exception as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise self.metadata.refusal(f"transformers rejects its config: {reason}") from error


def open_gguf(path: Path, *, with_tokenizer: bool) -> GgufModel:
    file = read_gguf(path)
    tensors = dict(file.tensors)
    settings = read_settings(file.metadata, tensors)
    weights = plan_weights(settings, tensors, file.metadata)
    if with_tokenizer:
        find_pre_tokenizer(file.metadata)
    counts: Counter[GGMLQuantizationType] = Counter()
    for tensor in tensors.values():
        counts[tensor.type] += math.prod(tensor.shape)
    types = [kind for kind, _ in counts.most_common()]
    if unknown := [kind.name for kind in types if not _can_dequantize(kind)]:
        raise file.metadata.refusal(f"the gguf package cannot dequantise its {unknown[0]} tensors")
    settings["dtype"] = {"F16": "float16", "BF16": "bfloat16"}.get(types[0].name, "float32")
    return GgufModel(file.metadata, settings, weights, _quantization(file.metadata, types))


def _can_dequantize(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _quantization(metadata: Metadata, types: list[GGMLQuantizationType]) -> str | None:
    """The name that the file gives to its mixture of types, or else its commonest quantised type.
    Some files are labelled F16 although their experts are quantised."""
    if not (quantized := [kind.name for kind in types if kind not in FLOAT_TYPES]):
        return None
    labels = {label.value: label.name.partition("MOSTLY_")[2] for label in LlamaFileType}
    label = labels.get(metadata.get("general.file_type", int, 0), "")
    return quantized[0] if label in ("", "F16", "BF16") else label
