"""The top-k, the log-sum-exp and the moments of each row of logits.

No program has more than one row, and only a row's length decides how it is tiled.
"""

import torch
import triton
from torch import Tensor

from logprobe_workers.engine.kernels.cuda import head_kernels as kernels
from logprobe_workers.engine.kernels.distributions import Distributions

BLOCK = 128
BLOCKS_AT_ONCE = 16
CHUNK, WARPS = 4096, 16  # of a program that walks a whole row


def summarise(logits: Tensor, count: int) -> tuple[Distributions, Tensor, Tensor]:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    rows, size = logits.shape
    blocks, count = triton.cdiv(size, BLOCK), min(count, size)
    maxima, sums = logits.new_empty((rows, blocks)), logits.new_empty((rows, blocks))
    best, log_sums = logits.new_empty((rows, count)), logits.new_empty((rows, 1))
    ids = torch.empty_like(best, dtype=torch.int64)
    kernels.reduce_blocks[rows, triton.cdiv(blocks, BLOCKS_AT_ONCE)](
        *(logits, maxima, sums, logits.stride(0), size, blocks, BLOCK, BLOCKS_AT_ONCE),
        num_warps=1,  # each thread then has four of a block's logits, which spares shuffles
    )
    kernels.pick_best[(rows,)](
        *(logits, maxima, sums, best, ids, log_sums, logits.stride(0), count),
        *(size, blocks, triton.next_power_of_2(blocks), BLOCK),
    )
    return Distributions(logits, best[:, :1], log_sums, exponentiate), best, ids


def exponentiate(scores: Tensor) -> Tensor:
    if not scores.is_contiguous():
        raise ValueError("The scores must be contiguous.")
    rows, size = scores.shape
    moments = scores.new_empty((rows, 3))
    # A group of tokens may have any size, and must not wait for a compiler.
    kernels.exponentiate[(rows,)](scores, moments, size, CHUNK, num_warps=WARPS)
    return moments
