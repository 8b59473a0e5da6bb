"""Repacks codes whose groups of columns have a scale each, and perhaps a zero point. That is every
format but GGML's. What the packed layout cannot hold exactly is widened."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from logprobe_workers.checkpoints.formats.weight import (
    FormatError,
    as_factor_type,
    assemble,
    row_ranges,
)
from logprobe_workers.checkpoints.narrowing import narrowest
from logprobe_workers.checkpoints.packing.codes import BLOCK, Encoding, pack_codes, unpack_codes
from logprobe_workers.checkpoints.packing.tensor import PackedTensor
from logprobe_workers.checkpoints.packing.weights import (
    LEAST_SPAN,
    WHOLE_ROW,
    Factor,
    Order,
    PackedWeights,
)

FP4, FP8 = Encoding(4, "e2m1"), Encoding(8, "e4m3")


@dataclass(frozen=True)
class Groups:
    """weight = (the code's value - its group's zero point) * its group's scale / divisor"""

    scales: Tensor  # [rows, groups]; plain bytes are E8M0
    span: int  # the columns of a group
    zeros: Tensor | None = None  # [rows, groups]
    of_columns: Tensor | None = None  # [depth]: each column's group, if not by its place
    divisor: Tensor | None = None  # [1] or [rows, 1]


def span_obstacle(span: int, depth: int) -> str | None:
    """What keeps groups of that many columns from being packed."""
    return f"groups of {span}" if span < depth and span % LEAST_SPAN else None


def by_rows(grid: Tensor, shape: Sequence[int], height: int) -> Tensor:
    """[all rows, groups], from a number for each block of `height` rows of a weight that has that
    shape. `grid` has two dimensions, or those of the weight."""
    chosen = torch.arange(shape[-2], device="cpu") // height
    numbers = grid.view(torch.uint8) if grid.itemsize == 1 else grid  # FP8 has few operations
    stack = numbers.expand(*shape[:-2], *grid.shape[-2:])
    return stack[..., chosen, :].flatten(0, -2).view(grid.dtype)


def from_words(encoding: Encoding, words: Tensor, depth: int, groups: Groups) -> Tensor:
    """The weight [rows, depth] of `words`, in which each row's codes are a string of bits."""
    words, scales, zeros = _in_blocks(words, encoding.bits), as_factor_type(groups.scales), None
    if groups.zeros is not None:
        # Only then are both of the layout's products exact.
        scales, zeros = narrowest(scales), groups.zeros.byte()
        is_exact = scales.itemsize == 2 and encoding == Encoding(encoding.bits)
        if not (is_exact and groups.divisor is None and zeros.equal(groups.zeros)):
            return _widened(lambda rows: encoding.values(words[rows]), depth, groups)
    columns = _sorted_columns(groups, depth)
    if columns is None or span_obstacle(groups.span, depth):
        return _widened(lambda rows: encoding.values(words[rows]), depth, groups)
    factors = (_factor(scales, groups.span, depth),)
    offsets = () if zeros is None else (*factors, _factor(zeros, groups.span, depth))
    weights = PackedWeights(encoding, depth, words, factors, offsets)
    if groups.divisor is not None:
        # For NVFP4 this can change a weight's last two bits from those of a division.
        reciprocal = groups.divisor.float().reciprocal().expand(len(words), 1).contiguous()
        weights = replace(weights, scales=(*factors, Factor(reciprocal, WHOLE_ROW)))
    return PackedTensor(weights if (columns.diff() == 1).all() else _in_order(weights, columns))


def from_floats(codes: Tensor, groups: Groups) -> Tensor:
    """The weight of 8-bit floats [rows, depth]."""
    if codes.dtype != torch.float8_e4m3fn:
        return _widened(lambda rows: codes[rows].float(), codes.shape[1], groups)
    if codes.view(torch.int8).max() == 127 or codes.view(torch.uint8).max() == 255:
        raise FormatError("one of its FP8 weights is NaN")
    return from_words(FP8, codes, codes.shape[1], groups)


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [rows, count]: the codes of each row's string of bits."""
    return unpack_codes(_in_blocks(words, bits), bits)[:, :count]


def _in_blocks(words: Tensor, bits: int) -> Tensor:
    """Rows of any type as int32, with each filled up to whole blocks."""
    string = words.contiguous().view(torch.uint8)
    if lacking := -string.shape[1] % (BLOCK * bits // 8):
        string = torch.nn.functional.pad(string, (0, lacking))
    return string.view(torch.int32)


def _factor(values: Tensor, span: int, depth: int) -> Factor:
    if span >= depth:
        return Factor(values.contiguous(), WHOLE_ROW)
    if span == LEAST_SPAN or span % BLOCK == 0:
        return Factor(values.contiguous(), span)
    return Factor(values[:, torch.arange(0, depth, LEAST_SPAN, device="cpu") // span], LEAST_SPAN)


def _group_numbers(groups: Groups, depth: int) -> Tensor:
    if groups.of_columns is None:
        return torch.arange(depth, device="cpu") // groups.span
    numbers, count = groups.of_columns.long(), groups.scales.shape[1]
    if numbers.shape != (depth,) or numbers.unique().tolist() != list(range(count)):
        raise FormatError(f"one of its g_idx does not deal {depth} columns to {count} groups")
    return numbers


def _sorted_columns(groups: Groups, depth: int) -> Tensor | None:
    """The columns, group after group, if each group has its span."""
    numbers, columns = _group_numbers(groups, depth).sort(stable=True)
    is_even = numbers.equal(torch.arange(depth, device="cpu") // groups.span)
    return columns if is_even and numbers[-1] + 1 == groups.scales.shape[1] else None


def _in_order(weights: PackedWeights, columns: Tensor) -> PackedWeights:
    """Moves the codes, in place, so that each group's are neighbours."""
    words, bits = weights.words, weights.encoding.bits
    for rows in row_ranges(len(words), weights.depth):
        codes = unpack_codes(words[rows], bits).numpy().take(columns.numpy(), axis=1)
        words[rows] = pack_codes(torch.from_numpy(codes), bits)
    return replace(weights, order=Order(columns[None].int(), words.new_zeros(len(words))))


def _widened(values_of: Callable[[slice], Tensor], depth: int, groups: Groups) -> Tensor:
    numbers, scales = _group_numbers(groups, depth), as_factor_type(groups.scales).float()
    if groups.divisor is not None:
        scales = scales / groups.divisor

    def piece(rows: slice) -> tuple[slice, Tensor]:
        values = values_of(rows)[:, :depth]
        if groups.zeros is not None:
            values = values - groups.zeros[rows].float()[:, numbers]
        return rows, values * scales[rows][:, numbers]

    return assemble(len(scales), map(piece, row_ranges(len(scales), depth)))
