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

from logprobe_workers.engine.kernels.x86.compiling import inlined, parallel, serial, spread
from logprobe_workers.engine.kernels.x86.simd import (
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
_SHORT_LEAD = 2048  # weights
_STORED_AS = {torch.float16: torch.int16, torch.bfloat16: torch.uint16}  # see `simd.load`


class NativeLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, leaves_gaps: bool = False) -> None:
        """With `leaves_gaps`, padding may stay between the output's rows, which spares a copy."""
        super().__init__()
        self._leaves_gaps = leaves_gaps
        self.weight = weight.new_empty(0)  # some models ask it for their type
        self._width, self._depth = weight.shape
        self._panels, self._bias = lay_out(weight, bias)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self._depth or inputs.dtype != torch.float32:
            raise ValueError("The inputs do not fit this layer.")  # the kernel checks nothing
        rows = np.ascontiguousarray(inputs.detach().numpy()).reshape(-1, self._depth)
        padded = np.empty((len(rows), self._bias.shape[1]), np.float32)
        _product(rows, self._panels, self._bias, padded, torch.get_num_threads())
        outputs = padded[:, : self._width]
        outputs = outputs if self._leaves_gaps else np.ascontiguousarray(outputs)
        return torch.from_numpy(outputs.reshape(*inputs.shape[:-1], self._width))


class NativeColumns(NativeLinear):
    """Some outputs of a product that is laid out already, whose memory it shares."""

    def __init__(self, panels: Any, biases: Any, first: int, width: int) -> None:
        nn.Module.__init__(self)
        begin, end, self._skipped = first // LANES, -(-(first + width) // LANES), first % LANES
        self._panels, self._bias = panels[begin:end], biases[:, begin * LANES : end * LANES].copy()
        self._width, self._depth, self._leaves_gaps = self._skipped + width, panels.shape[1], True

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs)[..., self._skipped :].contiguous()


def lay_out(weight: Tensor, bias: Tensor | None) -> tuple[Any, Any]:
    """Panels [width / LANES, depth, LANES] and biases [1, width], padded to whole panels."""
    width, depth = weight.shape
    padded = nn.functional.pad(_narrowest(weight.detach()), (0, 0, 0, -width % LANES))
    if padded.dtype == torch.bfloat16:
        panels = padded.reshape(-1, 2, LANES // 2, depth).permute(0, 3, 2, 1)
    else:
        panels = padded.reshape(-1, LANES, depth).transpose(1, 2)
    panels = panels.contiguous().view(-1, depth, LANES)
    biases = np.zeros((1, len(padded)), np.float32)
    if bias is not None:
        biases[0, :width] = bias.detach().numpy()
    return panels.view(_STORED_AS.get(panels.dtype, panels.dtype)).numpy(), biases


def _narrowest(weight: Tensor) -> Tensor:
    for dtype in _STORED_AS:
        if torch.equal((narrow := weight.to(dtype)).float(), weight):
            return narrow
    return weight


def _multiply(inputs: Any, panels: Any, starts: Any, outputs: Any, threads: int) -> None:
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        _take_shares(inputs, panels, starts, outputs, threads * _SHARES_PER_THREAD, counter)


_product, multiply = parallel(_multiply), spread(_multiply)  # for Python, and for other kernels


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
        # Each pass over a panel fetches its part of the next one. A lone pass looks less far
        # ahead, since at the end of a share the next panel is another thread's.
        pace = -(-LANES // -(-count // TILE_ROWS))
        lead = depth * LANES if count > TILE_ROWS else _SHORT_LEAD
        for panel in range(share * len(panels) // shares, (share + 1) * len(panels) // shares):
            weights = ahead(address(panels), panel * depth * LANES)
            coming = ahead(weights, lead)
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
