"""Fits an adapter's change to one layer to the base's weight: to its device, to this
tensor-parallel rank's part of it, and for DoRA to its norms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, distributed

from logprobe_workers.engine.kernels.interface import Factors
from logprobe_workers.engine.runners.adapter_targets import Target
from logprobe_workers.engine.runners.adapter_weights import Change

_WEIGHTS_AT_ONCE = 1 << 22  # which bounds the float64 copies


@dataclass(frozen=True)
class Sharding:
    """How a weight is split between the ranks."""

    mesh: Any = None
    placements: Any = ()

    @classmethod
    def of(cls, weight: Any) -> "Sharding":
        return cls(getattr(weight, "device_mesh", None), getattr(weight, "placements", ()))

    def splits(self, axis: int) -> bool:
        return any(getattr(x, "dim", None) in (axis, axis - 2) for x in self.placements)

    def part(self, matrix: Tensor, axis: int) -> Tensor:
        """This rank's rows of a matrix that has one for each place on that axis of the weight."""
        if not self.splits(axis):
            return matrix
        from torch.distributed.tensor import distribute_tensor  # slow to import

        whole = matrix.movedim(0, axis).contiguous()
        local = distribute_tensor(whole, self.mesh, self.placements, src_data_rank=None).to_local()
        return local.movedim(axis, 0).clone()  # or it might hold the whole


@dataclass(frozen=True)
class PartialNorms:
    """DoRA's norms of a sharded layer, of which each rank knows only a share."""

    squares: Tensor  # float64 [outputs]
    fill_gains: Callable[[Tensor], None]  # takes their sums over all ranks


@dataclass(frozen=True)
class BaseLayer:
    target: Target
    sharding: Sharding
    device: torch.device
    read_rows: Callable[[slice], Tensor]  # of this rank's part of the weight, as float32

    def place(self, change: Change) -> tuple[Change, PartialNorms | None]:
        """The change as this rank applies it. With partial norms, its gains are not yet set."""
        parameters = {name: x.to(self.device) for name, x in change.parameters.items()}
        weight = None if self.target.kind == "norm" else parameters.pop("weight", None)
        if weight is not None and not self._is_own(weight):
            parameters["weight"] = self._as_seen(self._as_seen(weight, 0).T, 1).T
        if change.factors is None:
            return Change(parameters=parameters), None
        whole = Factors(change.factors.down.to(self.device), change.factors.up.to(self.device))
        outputs = self._output_axis
        factors = Factors(
            self._as_seen(whole.down.T, 1 - outputs).T, self._as_seen(whole.up, outputs)
        )
        if change.magnitudes is None:
            return Change(factors, parameters=parameters), None
        gains, magnitudes = factors.up.new_empty(len(factors.up)), change.magnitudes.to(self.device)
        own = self._as_seen(torch.arange(len(magnitudes), device=self.device)[:, None], outputs)

        def fill_gains(squares: Tensor) -> None:
            gains.copy_((magnitudes / squares.sqrt())[own[:, 0]])

        placed = Change(replace(factors, gains=gains), parameters=parameters)
        if weight is None and self._is_split:
            return placed, PartialNorms(self._squares(whole), fill_gains)
        source = (
            self
            if weight is None
            else replace(self, sharding=Sharding(), read_rows=weight.__getitem__)
        )
        fill_gains(source._squares(whole))
        return placed, None

    @property
    def _output_axis(self) -> int:
        return int(self.target.kind == "embedding")

    @property
    def _is_split(self) -> bool:
        return self.sharding.splits(0) or self.sharding.splits(1)

    def _as_seen(self, matrix: Tensor, axis: int) -> Tensor:
        """`Sharding.part`, unless the layer is adapted where the ranks' parts are together."""
        target = self.target
        splits = target.splits_outputs if axis == self._output_axis else target.splits_inputs
        return self.sharding.part(matrix, axis) if splits else matrix

    def _is_own(self, weight: Tensor) -> bool:
        """Whether it is the base's weight, which PEFT saves beside an embedding's factors."""
        pairs = ((weight[rows].float(), self.read_rows(rows)) for rows in _chunks(*weight.shape))
        return not self._is_split and all(saved.equal(own) for saved, own in pairs)

    def _squares(self, factors: Factors) -> Tensor:
        """float64 [outputs]: each one's sum of squares over this rank's adapted weights. In float32
        its last bits would follow the number of threads."""
        outputs, sides = self._output_axis, (factors.up, factors.down.T)
        left, right = (self.sharding.part(sides[axis != outputs], axis).double() for axis in (0, 1))
        sums = left.new_zeros(len(right if outputs else left))
        for rows in _chunks(len(left), len(right)):
            weights = self.read_rows(rows).double().addmm_(left[rows], right.T)
            sums[slice(None) if outputs else rows] += weights.square_().sum(1 - outputs)
        places = torch.arange(len(factors.up), device=self.device)
        own = self.sharding.part(places[:, None], outputs)[:, 0]
        return sums.new_zeros(len(places)).index_copy_(0, own, sums)


def complete_norms(partial: list[PartialNorms]) -> None:
    """Adds the ranks' squares in their order, and sets the gains. All ranks call it together."""
    own = torch.cat([norms.squares for norms in partial])
    parts = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, own)
    sums = reduce(torch.add, parts).split([len(norms.squares) for norms in partial])
    for norms, squares in zip(partial, sums, strict=True):
        norms.fill_gains(squares)


def _chunks(rows: int, columns: int) -> Iterator[slice]:
    step = max(1, _WEIGHTS_AT_ONCE // columns)
    return (slice(first, first + step) for first in range(0, rows, step))
