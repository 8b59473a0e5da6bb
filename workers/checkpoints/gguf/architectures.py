"""Turns a GGUF's metadata into the settings of a transformers configuration.

An architecture stands here only if a test shows that its GGUF gives the original's numbers. What a
file leaves unsaid is as llama.cpp's loader takes it.
"""

from collections.abc import Callable
from typing import Any

from logprobe_workers.checkpoints.gguf.header import StoredTensor, quoted
from logprobe_workers.checkpoints.gguf.metadata import Metadata
from logprobe_workers.checkpoints.gguf.rope import (
    original_window,
    rope_parameters,
    take_factors,
    with_factors,
)

Settings = dict[str, Any]
Tensors = dict[str, StoredTensor]

_LONGEST_WINDOW = 1 << 24  # start-up checks masks over the whole window
_GEMMA3_27B_LAYERS = 62


def read_settings(metadata: Metadata, tensors: Tensors) -> Settings:
    """The settings, with `model_type`. Tensors that become settings are removed from `tensors`."""
    metadata.expect("general.type", "model")
    if (name := metadata.get("general.architecture", str)) not in _ARCHITECTURES:
        raise metadata.refusal(
            f"its architecture is {quoted(name)}; those served from GGUF are "
            f"{', '.join(_ARCHITECTURES)}"
        )
    keys = metadata.section(name)
    common = _common(keys, tensors)
    settings = common | _ARCHITECTURES[name](keys, tensors, common)
    if name != "phi3":
        keys.expect("rope.dimension_count", common["head_dim"])
        keys.expect("rope.scaling.attn_factor", 1.0)
    if "num_experts" not in settings:  # Mixtral's architecture is llama too
        keys.expect("expert_count", 0)
        keys.expect("expert_used_count", 0)
    keys.refuse_unread()
    return settings


def _common(keys: Metadata, tensors: Tensors) -> Settings:
    if (embeddings := tensors.get("token_embd.weight")) is None:
        raise keys.refusal("it lacks the tensor token_embd.weight")
    width = keys.positive("embedding_length", int)
    heads = keys.positive("attention.head_count", int)
    if heads % (key_heads := keys.positive("attention.head_count_kv", int, heads)):
        raise keys.unserved("attention.head_count_kv")
    if (head_dim := keys.positive("attention.key_length", int, width // heads)) % 2:
        raise keys.refusal(f"its heads have the odd size {head_dim}")
    if (window := keys.positive("context_length", int)) > _LONGEST_WINDOW:
        raise keys.unserved("context_length")
    keys.expect("attention.value_length", head_dim)
    keys.expect("vocab_size", embeddings.shape[0])
    keys.expect("attention.causal", True)
    return {
        "vocab_size": embeddings.shape[0],
        "hidden_size": width,
        "intermediate_size": keys.positive("feed_forward_length", int),
        "num_hidden_layers": keys.positive("block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        "max_position_embeddings": window,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # the tokenizer has them
    }


def _llama(keys: Metadata, tensors: Tensors, common: Settings) -> Settings:
    """Llama, and Mistral too. Llama 3.1's scaling is stored as a factor for each frequency."""
    has_factors = "rope_freqs.weight" in tensors
    rope = rope_parameters(keys, () if has_factors else ("linear", "yarn"), truncate=True)
    if has_factors:
        factors = take_factors(tensors, "rope_freqs.weight", common["head_dim"] // 2, keys)
        rope = with_factors(rope, factors, factors, common["max_position_embeddings"], 1.0)
    return {"model_type": "llama", "rope_parameters": rope}


def _qwen2(keys: Metadata, tensors: Tensors, common: Settings) -> Settings:
    rope = rope_parameters(keys, ("linear", "yarn"), truncate=True)
    return {"model_type": "qwen2", "rope_parameters": rope}


def _qwen3(keys: Metadata, tensors: Tensors, common: Settings) -> Settings:
    return _qwen2(keys, tensors, common) | {"model_type": "qwen3"}


def _qwen3_moe(keys: Metadata, tensors: Tensors, common: Settings) -> Settings:
    keys.expect("expert_shared_feed_forward_length", 0)
    return {
        **_qwen2(keys, tensors, common),
        **_experts(keys),
        "model_type": "qwen3_moe",
        "moe_intermediate_size": keys.positive("expert_feed_forward_length", int),
        "norm_topk_prob": True,
    }


def _gemma3(keys: Metadata, tensors: Tensors, common: Settings) -> Settings:
    span = keys.get("attention.sliding_window", int, 0)
    keys.expect("attention.sliding_window_pattern", 6)
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", float, 1e4)}
    is_27b = common["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    width_by_heads = common["hidden_size"] // common["num_attention_heads"]
    return {
        "model_type": "gemma3_text",
        **({"sliding_window": span} if span > 0 else {"sliding_window_pattern": 1}),
        "query_pre_attn_scalar": width_by_heads if is_27b else common["head_dim"],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
        "rope_parameters": {
            "sliding_attention": local,
            "full_attention": rope_parameters(keys, ("linear",), truncate=True),
        },
    }


def _phi3(keys: Metadata, tensors: Tensors, common: Settings) -> Settings:
    head_dim, switch = common["head_dim"], original_window(keys)
    rotated = keys.positive("rope.dimension_count", int, head_dim)
    if rotated > head_dim or int(head_dim * (share := rotated / head_dim)) != rotated:
        raise keys.unserved("rope.dimension_count")
    rope = rope_parameters(keys, (), truncate=True) | {"partial_rotary_factor": share}
    if "rope_factors_long.weight" in tensors:
        short, long = (
            take_factors(tensors, f"rope_factors_{side}.weight", rotated // 2, keys)
            for side in ("short", "long")
        )
        scale = keys.positive("rope.scaling.attn_factor", float, 1.0)
        rope = with_factors(rope, short, long, switch, scale)
    return {
        "model_type": "phi3",
        "rope_parameters": rope,
        "original_max_position_embeddings": switch,
        "sliding_window": max(keys.get("attention.sliding_window", int, 0), 0) or None,
    }


def _gpt_oss(keys: Metadata, tensors: Tensors, common: Settings) -> Settings:
    return {
        **_experts(keys),
        "model_type": "gpt_oss",
        "intermediate_size": keys.positive("expert_feed_forward_length", int),
        "sliding_window": keys.positive("attention.sliding_window", int),
        "rope_parameters": rope_parameters(keys, ("yarn",), truncate=False),
    }


def _experts(keys: Metadata) -> Settings:
    count, used = keys.positive("expert_count", int), keys.positive("expert_used_count", int)
    if used > count:
        raise keys.unserved("expert_used_count")
    return {"num_experts": count, "num_experts_per_tok": used}


_ARCHITECTURES: dict[str, Callable[[Metadata, Tensors, Settings], Settings]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
}
