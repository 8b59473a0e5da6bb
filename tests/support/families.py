"""Tiny models of each family, set so that leaving out any one transform changes their numbers."""

from tests.support.models import tiny_model

WINDOW = 256
GROUPED = {"num_key_value_heads": 2}
HEADS = GROUPED | {"head_dim": 16}
ONE_SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GEMMA = HEADS | ONE_SLIDING | {"query_pre_attn_scalar": 5, "final_logit_softcapping": 3.0}
LATENT = {"kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 10}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 4, "first_k_dense_replace": 1}
LATENT |= {"num_experts_per_tok": 2, "moe_intermediate_size": 16}


def long_rope(switch):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
    return {
        "original_max_position_embeddings": switch,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **factors},
    }


PACKED = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {"vocab_size": 515}),
    "opt": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.3}),
    "llama": ("llama", {}),
    "mistral": ("mistral", GROUPED | {"sliding_window": 4}),
    "qwen2": ("qwen2", GROUPED | ONE_SLIDING | {"use_sliding_window": True}),
    "qwen3": ("qwen3", HEADS | ONE_SLIDING | {"use_sliding_window": True}),
    "qwen3_moe": ("qwen3_moe", HEADS | EXPERTS | {"use_sliding_window": True, "sliding_window": 4}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5}),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3": ("phi3", GROUPED | {"sliding_window": 4}),
    "olmo2": ("olmo2", GROUPED),
    "granite": (
        "granite",
        GROUPED
        | {"logits_scaling": 3.0, "attention_multiplier": 0.2}
        | {"embedding_multiplier": 2.0, "residual_multiplier": 0.5},
    ),
    "cohere": ("cohere", GROUPED | {"logit_scale": 0.5, "use_qk_norm": True}),
    # Its window shows only in its mask, and only beyond the start-up comparison's length.
    "qwen2_moe": (
        "qwen2_moe",
        GROUPED
        | EXPERTS
        | ONE_SLIDING
        | {"use_sliding_window": True, "sliding_window": 30, "shared_expert_intermediate_size": 16},
    ),
    "dynamic RoPE": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "gpt_oss": ("gpt_oss", HEADS | ONE_SLIDING | {"num_local_experts": 4}),
    "deepseek_v2": ("deepseek_v2", LATENT | {"q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", LATENT | {"q_lora_rank": 16, "n_group": 1, "topk_group": 1}),
}

DELTA = HEADS | {"layer_types": ["linear_attention", "full_attention"]}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
RECURRENT = {
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_next": ("qwen3_next", DELTA | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "lfm2": ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("mamba", {"state_size": 4, "time_step_min": 0.1, "time_step_max": 0.5}),
    "granite4": (
        "granitemoehybrid",
        GROUPED
        | MAMBA2
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 2}
        | {"shared_intermediate_size": 16},
    ),
}

LLAMA4 = HEADS | {"intermediate_size_mlp": 64, "num_local_experts": 2, "no_rope_layers": [1, 0]}
# name -> (kind, settings, words of the reason)
PLAIN = {
    "bloom": ("bloom", {}, "attention interface"),
    "falcon": ("falcon", {"alibi": True}, "ALiBi"),
    "chunked attention": (
        "llama4_text",
        LLAMA4 | {"attention_chunk_size": 32, "attn_temperature_tuning": False},
        "neither causal nor a sliding window",
    ),
    "scaled queries": ("llama4_text", LLAMA4 | {"floor_scale": 30}, "from 30 tokens on"),
    "scaled beyond the window": ("llama4_text", LLAMA4 | {"floor_scale": 300}, "from 300 tokens"),
}


def family_model(name):
    kind, settings, *_ = (PACKED | RECURRENT | PLAIN)[name]
    return tiny_model(kind, **settings)
