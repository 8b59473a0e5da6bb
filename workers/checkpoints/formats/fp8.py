"""`quant_method: fp8`: codes times a scale for the whole matrix, for each row or for each block."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.checkpoints.formats.groups import (
    FP4,
    Groups,
    by_rows,
    from_floats,
    from_words,
    span_obstacle,
)
from logprobe_workers.checkpoints.formats.stored import StoredTensors
from logprobe_workers.checkpoints.formats.weight import FormatError, Weight, is_code

# As DeepSeek V3, vLLM's tools, DeepSeek V4 and Mistral name it. Each is a factor, `_inv` too.
_SCALE_NAMES = ("{weight}_scale_inv", "{weight}_scale", "{module}.scale", "{module}.qscale_weight")
_USUAL_BLOCK = (128, 128)
_FP4_PAIRS = (torch.int8, torch.float4_e2m1fn_x2)  # some such checkpoints hold experts in FP4


def quantized_weights(
    tensors: StoredTensors, settings: dict[str, Any], model: Any
) -> Iterator[Weight]:
    stated_block = settings.get("weight_block_size") or _USUAL_BLOCK
    for name, codes in tensors.items():
        names = (form.format(weight=name, module=name.rpartition(".")[0]) for form in _SCALE_NAMES)
        scale_name = next((candidate for candidate in names if candidate in tensors), None)
        if scale_name is None or codes.ndim < 2 or not is_code(codes) or name == scale_name:
            continue
        shape = (*codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype in _FP4_PAIRS else 1))
        grid = _grid(tensors[scale_name], shape)
        if grid is None or (block := _block(shape[-2:], grid[-2:], stated_block)) is None:
            raise FormatError(
                f"{scale_name} has the shape {list(tensors[scale_name].shape)}, which does not fit "
                f"a weight of {list(shape)}"
            )
        obstacle = span_obstacle(block[1], shape[-1])
        if codes.dtype not in (*_FP4_PAIRS, torch.float8_e4m3fn):
            obstacle = str(codes.dtype).removeprefix("torch.")
        repack = partial(_repack, shape, grid, block)
        yield tensors.weight(name, shape, (name, scale_name), repack, obstacle)


def _grid(scales: Tensor, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The scales' shape with as many dimensions as the weight, which may be a stack of experts."""
    stack = shape[:-2]
    if scales.numel() == 1:
        return (1,) * len(shape)
    if scales.shape == stack:
        return (*stack, 1, 1)
    if not stack and scales.shape == shape[:1]:
        return (shape[0], 1)
    return tuple(scales.shape) if scales.ndim >= 2 and scales.shape[:-2] == stack else None


def _block(shape: Sequence[int], grid: Sequence[int], stated: Sequence[int]) -> list[int] | None:
    """The rows and columns that share a scale. Only blocks of the stated size may be cut short."""
    sides = []
    for size, count, side in zip(shape, grid, stated, strict=True):
        if count == -(-size // side):
            sides.append(side)
        elif size % count == 0:
            sides.append(size // count)
        else:
            return None
    return sides


def _repack(
    shape: tuple[int, ...], grid: tuple[int, ...], block: list[int], codes: Tensor, scales: Tensor
) -> Tensor:
    groups = Groups(by_rows(scales.reshape(grid), shape, block[0]), block[1])
    if codes.dtype in _FP4_PAIRS:
        return from_words(FP4, codes.view(torch.uint8).flatten(0, -2), shape[-1], groups)
    return from_floats(codes.flatten(0, -2), groups)
