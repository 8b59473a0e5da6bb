"""LoRA adapters as two grouped products for each linear stage, however many share a step."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.kernels.cuda import linear
from logprobe_workers.engine.kernels.cuda.pieces import BLOCK, Pieces, pack, padded
from logprobe_workers.engine.kernels.interface import Array, Context, Factors, Upload
from logprobe_workers.engine.kernels.program import Projection

_RANK_BLOCK = 16

# The linear stages that an adapter may change, by their projections: a number, and their width.
Sites = Mapping[tuple[Projection, ...], tuple[int, int]]


@dataclass(frozen=True)
class PackedAdapter:
    addresses: Array  # [sites, down and up, 4], as in `linear.Scattered`; zeros for no change
    matrices: list[Pieces]  # which those point to


def pack_adapter(factors: Mapping[str, Factors], sites: Sites) -> PackedAdapter:
    """Where a stage joins several layers, each gets its own part of one rank."""
    packed = PackedAdapter(np.zeros((len(sites), 2, 4), np.int64), [])
    for projections, (number, width) in sites.items():
        if not (changed := [part for part in projections if part.path in factors]):
            continue
        down = torch.cat([factors[part.path].down for part in changed])
        up, rank = down.new_zeros((width, len(down))), 0
        for part in changed:
            own = factors[part.path].up
            up[part.first : part.first + part.width, rank : rank + own.shape[1]] = own
            rank += own.shape[1]
        for side, (factor, block) in enumerate([(down, BLOCK), (up, _RANK_BLOCK)]):
            packed.matrices.append(matrix := pack(factor[None], block))
            shape = len(factor), matrix.numbers.shape[3]
            packed.addresses[number, side] = *(x.data_ptr() for x in matrix), *shape
    return packed


class StepAdapters:
    def __init__(self, context: Context, sites: Sites, upload: Upload) -> None:
        self._sites, self._precision = sites, context.precision
        adapters: list[PackedAdapter] = list(context.adapters.values())
        table = np.stack([adapter.addresses for adapter in adapters], axis=2)
        self._ranks = table[:, 0, :, 2].max(1).tolist()
        assert context.adapter_numbers is not None
        choices = np.full(len(context.adapter_numbers), -1, np.float32)
        for group, number in enumerate(context.adapters):
            choices[context.adapter_numbers == number] = group
        self._addresses, by_token = upload([table, choices])
        self._grouping = linear.group_rows(by_token[:, None], len(adapters))

    def add(self, projections: tuple[Projection, ...], rows: Pieces, outputs: Tensor) -> None:
        """Adds each token's adapter's change to a stage's `outputs`."""
        number, width = self._sites[projections]
        if not (rank := self._ranks[number]):
            return
        down = linear.Scattered(self._addresses[number, 0], padded(rank, _RANK_BLOCK), BLOCK)
        up = linear.Scattered(self._addresses[number, 1], width, _RANK_BLOCK)
        low_rank = linear.multiply(rows, down, self._precision, grouping=self._grouping)
        cut = linear.cut_rows(low_rank, self._precision)
        linear.multiply(cut, up, self._precision, grouping=self._grouping, onto=outputs)
