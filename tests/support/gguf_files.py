"""Writes tiny models as GGUF files, with the keys and tensors of llama.cpp's converter."""

import math

import gguf
import numpy as np
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from logprobe_workers.checkpoints.packing.tensor import plain
from tests.support.families import EXPERTS, GROUPED, HEADS
from tests.support.models import tiny_model

Type = gguf.GGMLQuantizationType

ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
ARCHITECTURES["gpt_oss"] = "gpt-oss"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


_ORIGINAL = {"original_max_position_embeddings": 32}
_GEMMA = HEADS | {"sliding_window": 4, "num_hidden_layers": 7, "query_pre_attn_scalar": 16}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_FACTORS = {"short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 3.0, 5.0]}
_LLAMA31 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "Llama": ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.01}),
    "Llama 3.1": ("llama", HEADS | rope("llama3", **_LLAMA31, **_ORIGINAL)),
    "Llama with linear RoPE": ("llama", rope("linear", factor=4.0)),
    "Mistral": ("mistral", HEADS | {"sliding_window": None}),
    "Qwen2": ("qwen2", GROUPED),
    "Qwen3 with YaRN": ("qwen3", HEADS | rope("yarn", factor=8.0, **_ORIGINAL)),
    "Qwen3 MoE": ("qwen3_moe", HEADS | EXPERTS | {"norm_topk_prob": True}),
    "Gemma 3": (
        "gemma3_text",
        _GEMMA | {"rope_parameters": _GEMMA_ROPE, "final_logit_softcapping": 3.0},
    ),
    "Gemma 3 27B": ("gemma3_text", _GEMMA | {"num_hidden_layers": 62, "query_pre_attn_scalar": 8}),
    "Phi-3": ("phi3", GROUPED | {"sliding_window": 4, "original_max_position_embeddings": 256}),
    "Phi-3 with LongRoPE": (
        "phi3",
        GROUPED | _ORIGINAL | rope("longrope", partial_rotary_factor=0.75, **_FACTORS),
    ),
    "gpt-oss": (
        "gpt_oss",
        HEADS
        | {"sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
        | rope("yarn", factor=8.0, truncate=False, **_ORIGINAL),
    ),
}


def original_model(family, **changes):
    """No two of its norms or biases are alike, so that none can stand in for another."""
    kind, settings = FAMILIES[family]
    model = tiny_model(kind, **settings | changes)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or name.endswith("bias"):
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def vocabulary_keys(tokens, types, **keys):
    keys |= {"tokens": tokens, "token_type": types}
    return {f"tokenizer.ggml.{name}": value for name, value in keys.items()}


def byte_vocabulary(size=512, controls=("<|endoftext|>", "<|im_start|>", "<|im_end|>")):
    tokens = [*controls, *bytes_to_unicode().values(), "ab"]
    types = [gguf.TokenType.CONTROL] * len(controls) + [gguf.TokenType.NORMAL] * 257
    padding = [f"[PAD{token}]" for token in range(len(tokens), size)]
    types += [gguf.TokenType.UNUSED] * len(padding)
    keys = {"model": "gpt2", "pre": "gpt-2", "merges": ["a b"], "eos_token_id": 0}
    return vocabulary_keys(tokens + padding, types, **keys) | {"tokenizer.chat_template": CHATML}


def converted_metadata(config):
    kind, scaling = config.model_type, config.rope_parameters
    scaling = scaling.get("full_attention", scaling)
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": scaling["rope_theta"],
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
    }
    if scaling["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = scaling["rope_type"]
        keys["rope.scaling.factor"] = scaling["factor"]
    if scaling["rope_type"] in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = scaling["original_max_position_embeddings"]
    if scaling["rope_type"] == "longrope":
        switch = scaling["original_max_position_embeddings"]
        stretch = config.max_position_embeddings / switch
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch, switch))
        keys["rope.dimension_count"] = 2 * len(scaling["long_factor"])
    if kind in ("gemma3_text", "phi3", "gpt_oss"):
        keys["attention.sliding_window"] = config.sliding_window or 0
    if kind in ("qwen3_moe", "gpt_oss"):
        inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
        keys["expert_feed_forward_length"] = inner
        keys["expert_count"] = config.num_experts
        keys["expert_used_count"] = config.num_experts_per_tok
    architecture = ARCHITECTURES.get(kind, kind)
    own = {f"{architecture}.{name}": value for name, value in keys.items()}
    return {"general.architecture": architecture} | own


def converted_tensors(model):
    """float32 arrays, under the names that the `gguf` package's own table gives them."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    [number] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")): weight
        for key, parameter in model.named_parameters()
        for name, weight in _rewritten(key, plain(parameter).detach().float(), config, architecture)
    }
    scaling = config.rope_parameters
    if scaling.get("rope_type") == "llama3":
        usual = scaling["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = usual / model.model.rotary_emb.inv_freq
    if scaling.get("rope_type") == "longrope":
        for side in ("long", "short"):
            tensors[f"rope_factors_{side}.weight"] = torch.tensor(scaling[f"{side}_factor"])
    return {name: x.float().contiguous().numpy() for name, x in tensors.items()}


def _rewritten(name, weight, config, architecture):
    if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
        halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
        weight = halves.transpose(1, 2).flatten(0, 2)
    if architecture == "gemma3" and name.endswith("norm.weight"):
        weight = weight + 1
    if "experts" in name or "sinks" in name:
        is_bias = name.endswith("_bias")
        name = name.replace("_bias", ".bias") if is_bias else f"{name}.weight"
        if architecture == "gpt-oss" and weight.ndim == 3:
            weight = weight.mT
    if "experts.gate_up" not in name:
        return [(name, weight)]
    halves = (weight[:, ::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, 1)
    return zip((name.replace("gate_up", role) for role in ("gate", "up")), halves, strict=True)


def save_gguf(path, model, metadata=None, tensors=None, **splitting):
    """`metadata` and `tensors` change the converter's; None removes one. A tensor is an array, or
    raw blocks and their type."""
    keys = converted_metadata(model.config) | byte_vocabulary() | (metadata or {})
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), **splitting)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (converted_tensors(model) | (tensors or {})).items():
        if isinstance(tensor, np.ndarray):
            writer.add_tensor(name, tensor)
        elif tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def save_quantized_gguf(path, model, kind, experts=None, metadata=None):
    """Saves the matrices in this type, and rounds the model's own to what the file then holds."""

    def choose(name):
        return experts if "exps" in name or "experts" in name else kind

    def is_matrix(name, weight):
        return weight.ndim > 1 and not name.endswith("bias")

    blocks = {
        name: (gguf.quantize(weight, choose(name)), choose(name))
        for name, weight in converted_tensors(model).items()
        if is_matrix(name, weight)
    }
    path = save_gguf(path, model, metadata, blocks)
    for name, weight in model.named_parameters():
        if is_matrix(name, weight):
            is_transposed = weight.ndim == 3 and model.config.model_type == "gpt_oss"
            rows = weight.data.mT if is_transposed else weight.data
            codes = gguf.quantize(rows.contiguous().numpy(), choose(name))
            rows.copy_(torch.from_numpy(gguf.dequantize(codes, choose(name))))
    return path
