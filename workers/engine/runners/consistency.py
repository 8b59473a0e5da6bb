"""Patches the layers of transformers whose numbers depend on how a sequence is cut into passes, or
whose memory is out of proportion. Neither would show in the short start-up comparison.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_NO_LIMIT = (0, torch.inf)


def make_consistent(model: nn.Module) -> None:
    for module in model.modules():
        limit = tuple(getattr(module, "time_step_limit", None) or _NO_LIMIT)
        if limit != _NO_LIMIT:
            _replace_within(module, nn.functional.softplus, partial(_limited_softplus, limit))
        if type(module).__name__.endswith("Indexer"):
            _replace_within(module, Tensor.topk, _stable_topk)


def repeat_key_heads(model: nn.Module) -> None:
    """Has grouped-query layers give SDPA a key head for each query head. On CUDA only its slowest
    kernel takes groups in float32, and that one's memory grows with the square of the length."""
    for module in model.modules():
        if getattr(module, "num_key_value_groups", 1) > 1:
            _replace_within(module, nn.functional.scaled_dot_product_attention, _ungrouped)


def _ungrouped(query: Tensor, key: Tensor, value: Tensor, *others: Any, **named: Any) -> Tensor:
    if named.pop("enable_gqa", False):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return nn.functional.scaled_dot_product_attention(query, key, value, *others, **named)


def _limited_softplus(limit: tuple[float, ...], inputs: Tensor) -> Tensor:
    """Mamba-2's time step, clamped. Its prefill clamps it, but its decode step does not."""
    return nn.functional.softplus(inputs).clamp(*limit)


def _stable_topk(scores: Tensor, k: int, dim: int = -1, sorted: bool = True) -> Any:
    """A `topk` in which the earlier key wins a tie. Sparse attention's scores tie at zero, and
    torch would choose among those by the length of the whole sequence."""
    values, indices = scores.sort(dim=dim, descending=True, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


class _Replacing(TorchFunctionMode):
    def __init__(self, old: Callable[..., Any], new: Callable[..., Any]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        return (self._new if function is self._old else function)(*arguments, **(keywords or {}))


def _replace_within(module: nn.Module, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Replace a torch function inside this module only: other models may share the process."""
    forward = module.forward

    @wraps(forward)
    def replacing(*arguments: Any, **keywords: Any) -> Any:
        with _Replacing(old, new):
            return forward(*arguments, **keywords)

    vars(module)["forward"] = replacing
