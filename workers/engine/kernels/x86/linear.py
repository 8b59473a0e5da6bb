"""Linear layers: float32 arithmetic on weights that are packed once into panels.

Decoding is bound by reading the weights, and most checkpoints were saved in 16 bits. Where that
loses nothing they stay so, and are widened in registers. A row's result does not depend on the
other rows.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logprobe_workers.engine.kernels.x86.compiling import inlined, parallel, serial, thread_count
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    TILE_ROWS,
    add_outer,
    add_to_rows,
    address,
    atomic_increment,
    load,
    offset,
    prefetch,
    store,
    zero_tile,
)

_BLOCK_ROWS = 96  # inputs that stay in the second-level cache while the weights pass
_PARTIAL_SUM = 192  # terms summed by themselves: one long sum would gather more rounding error
_CHUNKS_PER_THREAD = 4
_SHORT_PREFETCH = 2048  # its distance, in weights
_STORED_AS = {torch.float16: torch.int16, torch.bfloat16: torch.uint16}  # see `simd.load`


class NativeLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, keeps_padding: bool = False) -> None:
        """With `keeps_padding`, padding may stay between the output's rows, which spares a copy."""
        super().__init__()
        self._keeps_padding = keeps_padding
        self.weight = weight.new_empty(0)  # some models ask it for their type
        self._width, self._depth = weight.shape
        self._panels, self._bias = pack_weights(weight, bias)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self._depth or inputs.dtype != torch.float32:
            raise ValueError("The inputs do not fit this layer.")  # the kernel checks nothing
        rows = np.ascontiguousarray(inputs.detach().numpy()).reshape(-1, self._depth)
        padded = np.empty((len(rows), self._bias.shape[1]), np.float32)
        _linear(torch.get_num_threads(), rows, self._panels, self._bias, padded, np.zeros(1, int))
        outputs = padded[:, : self._width]
        outputs = outputs if self._keeps_padding else np.ascontiguousarray(outputs)
        return torch.from_numpy(outputs.reshape(*inputs.shape[:-1], self._width))


class NativeColumns(NativeLinear):
    """A range of the outputs of a layer that is packed already, whose memory it shares."""

    def __init__(self, panels: Any, biases: Any, first: int, width: int) -> None:
        nn.Module.__init__(self)
        begin, end, self._skipped = first // LANES, -(-(first + width) // LANES), first % LANES
        self._panels, self._bias = panels[begin:end], biases[:, begin * LANES : end * LANES].copy()
        self._width, self._depth, self._keeps_padding = self._skipped + width, panels.shape[1], True

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs)[..., self._skipped :].contiguous()


def pack_weights(weight: Tensor, bias: Tensor | None) -> tuple[Any, Any]:
    """Returns panels [width / LANES, depth, LANES] and biases [1, width], padded with zeros."""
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


@parallel
def _linear(inputs: Any, panels: Any, biases: Any, outputs: Any, counter: Any) -> None:
    matmul(inputs, panels, biases, outputs, address(counter))


@serial
def matmul(inputs: Any, panels: Any, starts: Any, outputs: Any, counter: Any) -> None:
    """outputs [rows, width] = starts [1 or rows, width] + inputs [rows, depth] @ the panels.
    All threads call it, and take chunks of the work by `counter`, which points to a zero."""
    (rows, depth), width = inputs.shape, outputs.shape[1]
    blocks, chunks = -(-rows // _BLOCK_ROWS), thread_count() * _CHUNKS_PER_THREAD
    while True:
        job = atomic_increment(counter)
        if job >= blocks * chunks:
            return
        block, chunk = divmod(job, chunks)
        first = block * _BLOCK_ROWS
        count = min(_BLOCK_ROWS, rows - first)
        # Each pass over a panel prefetches its part of the next one. A single pass looks less far
        # ahead, since at the end of a chunk the next panel is another thread's.
        prefetch_step = -(-LANES // -(-count // TILE_ROWS))
        distance = depth * LANES if count > TILE_ROWS else _SHORT_PREFETCH
        for panel in range(chunk * len(panels) // chunks, (chunk + 1) * len(panels) // chunks):
            weights = offset(address(panels), panel * depth * LANES)
            upcoming = offset(weights, distance)
            for row in range(first, first + count):
                start = offset(address(starts), min(row, len(starts) - 1) * width + panel * LANES)
                store(offset(address(outputs), row * width + panel * LANES), load(start))
            row = first
            while row < first + count:
                left = first + count - row
                source = offset(address(inputs), row * depth)
                target = offset(address(outputs), row * width + panel * LANES)
                operands = source, depth, weights, target, width, upcoming, prefetch_step
                if left >= TILE_ROWS:
                    row += _tile(zero_tile(TILE_ROWS), operands)
                elif left >= 4:
                    row += _tile(zero_tile(4), operands)
                elif left >= 2:
                    row += _tile(zero_tile(2), operands)
                else:
                    row += _tile(zero_tile(1), operands)
                upcoming = offset(upcoming, depth * prefetch_step)


@inlined
def _tile(zeros: Any, operands: Any) -> int:
    source, depth, weights, target, width, upcoming, prefetch_step = operands
    for begin in range(0, depth, _PARTIAL_SUM):
        sums = zeros
        for k in range(begin, min(begin + _PARTIAL_SUM, depth)):
            prefetch(offset(upcoming, k * prefetch_step))
            sums = add_outer(sums, offset(source, k), depth, load(offset(weights, k * LANES)))
        add_to_rows(target, width, sums)
    return len(zeros)
