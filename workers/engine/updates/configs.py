"""Compares the config that comes with an update's tensors with that of the served model."""

import math
from typing import Any

from logprobe_workers.messages.weights import update_error

# What changes the numbers and no tensor's shape. Trainers change others, such as `use_cache`.
_COMPARED = (
    *("rope_parameters", "num_attention_heads", "sliding_window", "layer_types"),
    *("hidden_act", "hidden_activation", "activation_function"),
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
    *("num_experts_per_tok", "norm_topk_prob", "attn_logit_softcapping", "final_logit_softcapping"),
)


def check_config(given: dict[str, Any], served: Any) -> None:
    """Refuses the config of a model that would compute otherwise with the same tensors."""
    served = served.get_text_config()
    try:
        given = given.get("text_config") or given
        if given.get("model_type") != served.model_type:  # its keys may have other meanings
            return
        config = type(served).from_dict(served._decode_special_floats(given))  # which copies it
    except Exception as error:
        raise update_error("its config cannot be read") from error
    for key in _COMPARED:
        _compare(key, getattr(config, key, None), getattr(served, key, None))


def _compare(key: str, given: Any, served: Any) -> None:
    if isinstance(given, dict) and isinstance(served, dict):
        for inner in sorted(given.keys() & served.keys()):
            _compare(inner, given[inner], served[inner])
        return
    are_numbers = isinstance(given, int | float) and isinstance(served, int | float)
    # A GGUF has its numbers in float32.
    if not (math.isclose(given, served, rel_tol=1e-6) if are_numbers else given == served):
        values = f"{str(given)[:100]}, and the served model's is {str(served)[:100]}"
        raise update_error(f"its config's `{key}` is {values}")
