"""Rows of quantised weights, in the layout that every format is repacked to without loss.

    weight = value of its code * product of its scales - product of its offsets

Each product is rounded to float32, in order. The formats' scales are so short that only the
subtraction rounds, so a kernel's fused multiply-add gives the same weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd
from typing import Self

import torch
from torch import Tensor

from logprobe_workers.checkpoints.packing.codes import BLOCK, Encoding

WHOLE_ROW = 1 << 30  # as a span
LEAST_SPAN = 16
FACTOR_TYPES = (torch.int8, torch.uint8, torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True, eq=False)
class Factor:
    """A number for each group of a row's columns. The last group may be cut short."""

    values: Tensor  # [rows, groups], of one of `FACTOR_TYPES`
    span: int  # the columns of a group: `LEAST_SPAN`, a multiple of `BLOCK`, or `WHOLE_ROW`


@dataclass(frozen=True)
class Layout:
    """All that a kernel is compiled for. Each factor is given by its type and its span."""

    encoding: Encoding
    scales: tuple[tuple[torch.dtype, int], ...]
    offsets: tuple[tuple[torch.dtype, int], ...]


@dataclass(frozen=True, eq=False)
class Order:
    """The columns that the codes belong to, where a group's are not neighbours (act-order)."""

    columns: Tensor  # int32 [orders, depth]: each is a permutation
    of_rows: Tensor  # int32 [rows]: which of them each row has


@dataclass(frozen=True, eq=False)
class PackedWeights:
    encoding: Encoding
    depth: int
    words: Tensor  # int32 [rows, blocks * bits], from `pack_codes`
    scales: tuple[Factor, ...]  # at least one
    offsets: tuple[Factor, ...] = ()  # only where the encoding's zero is 0
    order: Order | None = None

    def __post_init__(self) -> None:
        """Kernels check no bounds, so this does."""
        words = len(self), -(-self.depth // BLOCK) * self.encoding.bits
        fits = (
            self.words.shape == words
            and self.words.dtype == torch.int32
            and all(
                factor.values.shape == (len(self), -(-self.depth // factor.span))
                and factor.values.dtype in FACTOR_TYPES
                and (factor.span == LEAST_SPAN or factor.span % BLOCK == 0)
                for factor in self.factors
            )
        )
        if not (fits and self.scales) or (self.offsets and self.encoding.zero):
            raise ValueError(f"The parts of packed weights do not fit {self.layout}.")

    def __len__(self) -> int:
        return len(self.words)

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.scales + self.offsets

    @property
    def row_tensors(self) -> list[Tensor]:
        """The tensors that have an entry for each row."""
        orders = [self.order.of_rows] if self.order else []
        return [self.words, *(factor.values for factor in self.factors), *orders]

    @property
    def layout(self) -> Layout:
        scales, offsets = (
            tuple((factor.values.dtype, factor.span) for factor in factors)
            for factors in (self.scales, self.offsets)
        )
        return Layout(self.encoding, scales, offsets)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + sum(factor.values.nbytes for factor in self.factors)

    def dequantize(self) -> Tensor:
        """float32 [rows, depth]"""
        values = self.encoding.values(self.words)
        span = gcd(values.shape[1], *(factor.span for factor in self.factors))
        groups = values.unflatten(1, (-1, span))  # [rows, groups, span]
        groups.mul_(_product(self.scales, span, groups.shape[1]))
        if self.offsets:
            groups.sub_(_product(self.offsets, span, groups.shape[1]))
        values = values[:, : self.depth]
        if self.order is None:
            return values.contiguous()
        columns = self.order.columns[self.order.of_rows].long()
        return values.new_empty(values.shape).scatter_(1, columns, values)

    def rows(self, chosen: slice | Tensor) -> Self:
        """Those rows. With a slice they share these weights' memory."""
        return self.map(lambda values: values[chosen])

    def columns(self, start: int, stop: int) -> Self | None:
        """Those columns, if they can be cut out without unpacking."""
        if (start, stop) == (0, self.depth):
            return self
        if start % BLOCK or self.order is not None:
            return None

        def cut(factor: Factor) -> Factor:
            if factor.span == WHOLE_ROW:
                return factor
            span = gcd(factor.span, start)  # a group that is cut becomes several
            firsts = torch.arange(start, stop, span, device=self.words.device)
            return Factor(factor.values[:, firsts // factor.span], span)

        bits = self.encoding.bits
        return replace(
            self,
            depth=stop - start,
            words=self.words[:, start // BLOCK * bits : -(-stop // BLOCK) * bits].contiguous(),
            scales=tuple(map(cut, self.scales)),
            offsets=tuple(map(cut, self.offsets)),
        )

    def to(self, device: torch.device) -> Self:
        moved = self.map(lambda values: values.to(device))
        if moved.order is None:
            return moved
        return replace(moved, order=replace(moved.order, columns=moved.order.columns.to(device)))

    def group_orders(self, groups: int) -> Tensor | None:
        """int32 [groups, depth]: the order of each equal share of the rows. It is None if there is
        no order, or if the rows of a share disagree."""
        if self.order is None:
            return None
        distinct, numbers = self.order.columns.unique(dim=0, return_inverse=True)
        shares = numbers[self.order.of_rows].view(groups, -1)
        return distinct[shares[:, 0]] if (shares == shares[:, :1]).all() else None

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """The weights with a change to each of `row_tensors`."""
        scales, offsets = (
            tuple(Factor(change(factor.values), factor.span) for factor in factors)
            for factors in (self.scales, self.offsets)
        )
        order = self.order and Order(self.order.columns, change(self.order.of_rows))
        return replace(self, words=change(self.words), scales=scales, offsets=offsets, order=order)


def join_rows(parts: Sequence[PackedWeights]) -> PackedWeights | None:
    """The rows of all parts, one after another, if they have one layout and depth."""
    first = parts[0]
    if len({(part.layout, part.depth) for part in parts}) > 1:
        return None
    factors = tuple(
        Factor(torch.cat([factor.values for factor in same]), same[0].span)
        for same in zip(*(part.factors for part in parts), strict=True)
    )
    scales, offsets = factors[: len(first.scales)], factors[len(first.scales) :]
    words = torch.cat([part.words for part in parts])
    order = _joined_order(parts) if any(part.order for part in parts) else None
    return PackedWeights(first.encoding, first.depth, words, scales, offsets, order)


def _joined_order(parts: Sequence[PackedWeights]) -> Order:
    natural = torch.arange(parts[0].depth, dtype=torch.int32, device=parts[0].words.device)[None]
    columns: list[Tensor] = []
    of_rows = []
    for part in parts:
        order = part.order or Order(natural, natural.new_zeros(len(part)))
        of_rows.append(order.of_rows + sum(map(len, columns)))
        columns.append(order.columns)
    return Order(torch.cat(columns), torch.cat(of_rows))


def _product(factors: Sequence[Factor], span: int, groups: int) -> Tensor:
    """float32 [rows, groups, 1], for groups of `span` columns."""

    def spread(factor: Factor) -> Tensor:
        values = factor.values.float()
        if factor.span != span:
            firsts = torch.arange(groups, device=values.device) * span
            return values[:, (firsts // factor.span).clamp_(max=values.shape[1] - 1)]
        if values.shape[1] < groups:  # the padding of the last block
            return torch.nn.functional.pad(values, (0, groups - values.shape[1]))
        return values

    return reduce(torch.mul, map(spread, factors))[..., None]
