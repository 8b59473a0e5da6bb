"""`quant_method: fp8`: codes times a scale for the whole matrix, for each row or for each block."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.checkpoints.formats.weight import (
    FormatError,
    QuantizedWeight,
    Tensors,
    decode_scales,
    is_code,
    unpack_fp4,
)

# As DeepSeek V3, vLLM's tools, DeepSeek V4 and Mistral name it. Each is a factor, `_inv` too.
_SCALE_NAMES = ("{weight}_scale_inv", "{weight}_scale", "{module}.scale", "{module}.qscale_weight")
_USUAL_BLOCK = (128, 128)
_FP4_PAIRS = (torch.int8, torch.float4_e2m1fn_x2)  # some such checkpoints hold experts in FP4


def quantized_weights(
    tensors: Tensors, settings: dict[str, Any], model: Any
) -> Iterator[QuantizedWeight]:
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
        yield QuantizedWeight(name, shape, (name, scale_name), partial(_dequantize, grid, block))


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


def _dequantize(grid: tuple[int, ...], block: list[int], codes: Tensor, scales: Tensor) -> Tensor:
    values = unpack_fp4(codes) if codes.dtype in _FP4_PAIRS else codes.float()
    by_row = decode_scales(scales).reshape(grid).repeat_interleave(block[0], -2)
    by_row = by_row[..., : values.shape[-2], :]  # [..., rows, blocks in a row]
    whole, rest = divmod(values.shape[-1], block[1])
    values[..., : whole * block[1]].unflatten(-1, (whole, block[1])).mul_(by_row[..., :whole, None])
    if rest:
        values[..., -rest:].mul_(by_row[..., -1:])
    return values
