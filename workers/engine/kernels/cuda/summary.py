"""The top-k and log-sum-exp of each row of logits, from one pass over it."""

import torch
import triton
from torch import Tensor

from logprobe_workers.engine.kernels.cuda import head_kernels as kernels
from logprobe_workers.engine.kernels.distributions import Distributions

BLOCK = 128
BLOCKS_AT_ONCE = 32


def summarise(logits: Tensor, count: int) -> tuple[Distributions, Tensor, Tensor]:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    rows, size = logits.shape
    blocks, count = triton.cdiv(size, BLOCK), min(count, size)
    maxima, sums = logits.new_empty((rows, blocks)), logits.new_empty((rows, blocks))
    best, log_sums = logits.new_empty((rows, count)), logits.new_empty((rows, 1))
    ids = torch.empty_like(best, dtype=torch.int64)
    kernels.reduce_blocks[rows, triton.cdiv(blocks, BLOCKS_AT_ONCE)](
        logits, maxima, sums, logits.stride(0), size, blocks, BLOCK, BLOCKS_AT_ONCE
    )
    kernels.pick_best[(rows,)](
        *(logits, maxima, sums, best, ids, log_sums, logits.stride(0), count),
        *(size, blocks, triton.next_power_of_2(blocks), BLOCK),
    )
    return Distributions(logits, best[:, :1], log_sums), best, ids
