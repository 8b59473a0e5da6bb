"""What a model's structure rules out, where the short start-up comparison would not show it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from logprobe_workers.engine.runners.recurrence import mixers_of
from logprobe_workers.engine.runners.runner import UnsupportedModelError

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # batch, head, query, key -> visible

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
# The last two stand between recurrent layers in some families.
_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba", "hybrid", "mlp", "moe"}


def packing_obstacle(model: Any) -> str | None:
    """Why unrelated sequences cannot share one row of this model's input, if they cannot."""
    config = model.config.get_text_config()
    if getattr(config, "alibi", False):
        return "it uses ALiBi"
    mixers = mixers_of(decoder := model.get_decoder())
    known = _ATTENTION_LAYERS | (_RECURRENT_LAYERS if mixers else set())
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := sorted(kinds - known):
        return f"it has {' and '.join(others)} layers"
    mixed = {module for mixer in mixers for module in mixer.modules()}
    if any(isinstance(m, nn.Conv1d) and m not in mixed for m in decoder.modules()):
        return "it has convolutional layers"
    # Llama 4 takes these places from the cache object, and a packed row outgrows any window.
    if getattr(config, "attn_temperature_tuning", False):
        return f"it scales queries by their place in the input from {config.floor_scale} tokens on"
    has_attention = not mixers or hasattr(config, "num_attention_heads")
    if has_attention and not model._can_set_attn_implementation():
        return "it does not use transformers' attention interface"
    return None


def rope_switch(config: Any, window: int) -> int | None:
    """The length beyond which all of a sequence's positions get other RoPE frequencies, if the
    window reaches it."""
    for parameters in _rope_parameters(config):
        kind = parameters.get("rope_type") or ""
        if kind == "longrope" and window > parameters["original_max_position_embeddings"]:
            return int(parameters["original_max_position_embeddings"])
        # Dynamic RoPE is fixed up to the model's own window, which loading never exceeds.
        if "dynamic" in kind and window > config.max_position_embeddings:
            raise UnsupportedModelError("beyond its window, its RoPE depends on earlier requests")
    return None


def freeze_rope(model: nn.Module) -> None:
    """Turn off dynamic RoPE updates, for a window without a `rope_switch`. Their check would
    synchronise with the device in every step."""
    for module in model.modules():
        kind = vars(module).get("rope_type")
        if isinstance(kind, str | dict) and type(module).__name__.endswith("RotaryEmbedding"):
            vars(module)["rope_type"] = _static(kind)


def sliding_window(rule: MaskRule, window: int) -> int | None:
    """How far back a mask lets a query see, or None for the whole context. The mask is what eager
    attention obeys: some models never pass their window on as an argument."""
    queries = torch.tensor([0, 1, window // 3, window // 2, window - 2, window - 1])[:, None]
    keys, first = torch.arange(window)[None], torch.tensor(0)
    visible = rule(first, first, queries, keys)
    span = int(visible[-1].sum())
    if not torch.equal(visible, (keys <= queries) & (keys > queries - span)):
        raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")
    return span if span < window else None


def _static(kind: Any) -> Any:
    if isinstance(kind, dict):  # by the type of layer
        return {name: _static(value) for name, value in kind.items()}
    return "default" if kind == "longrope" or "dynamic" in kind else kind


def _rope_parameters(config: Any) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return by_layer_type or [parameters]
