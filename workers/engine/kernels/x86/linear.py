"""Linear layers: float32 arithmetic on weights that are laid out once for it.

Decoding is bound by reading the weights, and most checkpoints were saved in 16 bits. Where that
loses nothing they stay so, and are widened in registers. A row's result does not depend on the
other rows.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from workers.engine.kernels.x86.compiling import inlined, parallel, serial
from workers.engine.kernels.x86.simd import (
    LANES,
    TILE_ROWS,
    add_outer,
    add_to_rows,
    address,
    ahead,
    claim,
    load,
    prefetch,
    store,
    zero_tile,
)

_BLOCK_ROWS = 96  # inputs that stay in the second-level cache while the weights pass
_RUN = 192  # terms summed by themselves: one long sum would gather more rounding error
_SHARES_PER_THREAD = 4
_STORED_AS = {torch.float16: torch.int16, torch.bfloat16: torch.uint16}  # see `simd.load`


class NativeLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, leaves_gaps: bool = False) -> None:
        """With `leaves_gaps`, padding may stay between the output's rows, which spares a copy."""
        super().__init__()
        self._leaves_gaps = leaves_gaps
        self._width, self._depth = weight.shape
        padding = -self._width % LANES
        padded = nn.functional.pad(_narrowest(weight.detach()), (0, 0, 0, padding))
        panels = padded.reshape(-1, LANES, self._depth).transpose(1, 2).contiguous()
        self._panels = panels.view(_STORED_AS.get(panels.dtype, panels.dtype)).numpy()
        self._bias = np.zeros((1, self._width + padding), np.float32)
        if bias is not None:
            self._bias[0, : self._width] = bias.detach().numpy()

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.detach().numpy().reshape(-1, inputs.shape[-1])
        return torch.from_numpy(self.product(rows).reshape(*inputs.shape[:-1], self._width))

    def product(self, rows: Any, added: Any = None) -> Any:
        """float32 [rows, depth] -> [rows, width]. `added` [rows, width] replaces the bias."""
        outputs = np.empty((len(rows), self._bias.shape[1]), np.float32)
        fits = added is None or added.shape == outputs.shape
        if not (fits and rows.shape[1] == self._depth and rows.dtype == np.float32):
            raise ValueError("The operands do not fit this layer.")  # the kernel checks nothing
        starts = self._bias if added is None else added
        _product(np.ascontiguousarray(rows), self._panels, starts, outputs, torch.get_num_threads())
        unpadded = outputs[:, : self._width]
        return unpadded if self._leaves_gaps else np.ascontiguousarray(unpadded)


def _narrowest(weight: Tensor) -> Tensor:
    for dtype in _STORED_AS:
        if torch.equal((narrow := weight.to(dtype)).float(), weight):
            return narrow
    return weight


@parallel
def _product(inputs: Any, panels: Any, starts: Any, outputs: Any, threads: int) -> None:
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        _take_shares(inputs, panels, starts, outputs, threads * _SHARES_PER_THREAD, counter)


@serial
def _take_shares(
    inputs: Any, panels: Any, starts: Any, outputs: Any, shares: int, counter: Any
) -> None:
    """inputs [rows, depth], panels [width / LANES, depth, LANES], outputs [rows, width]; sums
    begin at `starts` [1 or rows, width]."""
    (rows, depth), width = inputs.shape, outputs.shape[1]
    blocks = -(-rows // _BLOCK_ROWS)
    while True:
        job = claim(address(counter))
        if job >= blocks * shares:
            return
        block, share = divmod(job, shares)
        first = block * _BLOCK_ROWS
        count = min(_BLOCK_ROWS, rows - first)
        # Each pass over a panel fetches its part of the next one.
        pace = -(-LANES // -(-count // TILE_ROWS))
        for panel in range(share * len(panels) // shares, (share + 1) * len(panels) // shares):
            weights = ahead(address(panels), panel * depth * LANES)
            coming = ahead(weights, depth * LANES)
            for row in range(first, first + count):
                start = ahead(address(starts), min(row, len(starts) - 1) * width + panel * LANES)
                store(ahead(address(outputs), row * width + panel * LANES), load(start))
            row = first
            while row < first + count:
                left = first + count - row
                source = ahead(address(inputs), row * depth)
                target = ahead(address(outputs), row * width + panel * LANES)
                operands = source, depth, weights, target, width, coming, pace
                if left >= TILE_ROWS:
                    row += _tile(zero_tile(TILE_ROWS), operands)
                elif left >= 4:
                    row += _tile(zero_tile(4), operands)
                elif left >= 2:
                    row += _tile(zero_tile(2), operands)
                else:
                    row += _tile(zero_tile(1), operands)
                coming = ahead(coming, depth * pace)


@inlined
def _tile(zeros: Any, operands: Any) -> int:
    source, depth, weights, target, width, coming, pace = operands
    for begin in range(0, depth, _RUN):
        sums = zeros
        for k in range(begin, min(begin + _RUN, depth)):
            prefetch(ahead(coming, k * pace))
            sums = add_outer(sums, ahead(source, k), depth, load(ahead(weights, k * LANES)))
        add_to_rows(target, width, sums)
    return len(zeros)
