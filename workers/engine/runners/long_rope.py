"""LongRoPE in a packed pass, where sequences on both sides of its switch share one row.

The model's own code fills a table for each side. A token of a long sequence is then given its
position plus the switch, which is its place in the two tables joined.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.engine.runners.packed_attention import IMPLEMENTATIONS
from logprobe_workers.engine.runners.runner import UnsupportedModelError

Angles = tuple[Tensor, ...]  # cosines and sines, [1, tokens, dim]


def precompute(model: Any, switch: int, window: int) -> None:
    modules = [m for m in model.modules() if type(m).__name__.endswith("RotaryEmbedding")]
    if len(modules) != 1 or modules[0].rope_type != "longrope":
        raise UnsupportedModelError(f"its RoPE changes for sequences of more than {switch} tokens")
    [module], like = modules, torch.zeros(1, dtype=model.dtype, device=model.device)
    sides = [module(like, torch.arange(n, device=model.device)[None]) for n in (switch, window)]
    tables = [torch.cat(pair, dim=1)[0] for pair in zip(*sides, strict=True)]
    vars(module)["forward"] = partial(_look_up, module.config, tables, module.forward)


def _look_up(
    config: Any,
    tables: list[Tensor],
    compute: Callable[..., Angles],
    like: Tensor,
    position_ids: Tensor,
) -> Angles:
    if config._attn_implementation not in IMPLEMENTATIONS:
        return compute(like, position_ids)
    return tuple(table[position_ids] for table in tables)
