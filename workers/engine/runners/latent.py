"""Multi-head latent attention (DeepSeek's MLA), cached as it is before its expansion.

The expansion is linear, so its part for the keys can be applied to the query, and its part for the
values to the result. All heads then attend to one vector, which is both key and value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class Latent:
    def __init__(self, module: Any) -> None:
        self._plain, rank = module.qk_nope_head_dim, module.kv_lora_rank
        weight = module.kv_b_proj.weight.detach().view(-1, self._plain + module.v_head_dim, rank)
        self._to_latent = weight[:, : self._plain]  # [heads, dim without RoPE, rank]
        self._to_value = weight[:, self._plain :].mT  # [heads, rank, value dim]

    def query(self, query: Tensor) -> Tensor:
        """[1, heads, tokens, dim] -> [1, heads, tokens, rank + RoPE's dim]"""
        latent = query[..., : self._plain] @ self._to_latent
        return torch.cat([latent, query[..., self._plain :]], dim=-1)

    def output(self, mixed: Tensor) -> Tensor:
        """[1, tokens, heads, rank + RoPE's dim] -> [1, tokens, heads, value dim]"""
        latent = mixed[..., : self._to_value.shape[1]].transpose(1, 2)
        values: Tensor = latent @ self._to_value
        return values.transpose(1, 2)


def keep_latent(model: Any, implementations: tuple[str, ...]) -> None:
    """Skip the expansion whenever the model uses one of these attention functions."""
    for module in model.modules():
        expansion = getattr(module, "kv_b_proj", None)
        if hasattr(module, "expand_kv") and _is_plain_product(expansion):
            unexpanded = partial(_unexpanded, module.config, implementations, module.expand_kv)
            vars(module).update(latent=Latent(module), expand_kv=unexpanded)


def latent_of(module: nn.Module) -> Latent | None:
    latent: Latent | None = vars(module).get("latent")
    return latent


def _is_plain_product(layer: Any) -> bool:
    """Whether it is a linear layer without a bias, and neither sharded nor quantised."""
    is_linear = type(layer) is nn.Linear and "forward" not in vars(layer)
    return is_linear and layer.bias is None and not hasattr(layer.weight, "placements")


def _unexpanded(
    config: Any,
    implementations: tuple[str, ...],
    expand: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    latent: Tensor,
    rotary: Tensor,
) -> tuple[Tensor, Tensor]:
    if config._attn_implementation not in implementations:
        return expand(latent, rotary)
    both = torch.cat([latent, rotary], dim=-1)
    return both, both
