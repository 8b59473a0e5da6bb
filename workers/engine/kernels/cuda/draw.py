"""Draws the reference sampler's tokens from its noise, without sorting the vocabulary."""

import math

import numpy as np
import torch
import triton
from torch import Tensor

from logprobe_workers.engine.batch import SamplingArrays
from logprobe_workers.engine.kernels.cuda import draw_kernels as kernels
from logprobe_workers.engine.kernels.cuda.summary import CHUNK, WARPS
from logprobe_workers.engine.kernels.interface import Upload
from logprobe_workers.engine.kernels.reference import noise
from logprobe_workers.engine.kernels.reference.draw import BLOCK, kept_counts, temperatures

BLOCKS_AT_ONCE = 4


def draw(
    logits: Tensor, settings: SamplingArrays, upload: Upload, probs: Tensor | None = None
) -> Tensor:
    logits = logits.contiguous()
    rows, size = logits.shape
    before, after = temperatures(settings)
    top_k = kept_counts(settings, size)
    floors = [math.log(min_p) if min_p else -math.inf for min_p in settings["min_p"].tolist()]
    columns = [1 / before, 1 / (before * after), floors, top_k, settings["top_p"]]
    numbers, keys = upload([np.stack(columns, axis=1), noise.keys(settings).view(np.int64)])
    peaks, tokens = logits.amax(-1), torch.empty_like(keys)
    cuts, last_ids = torch.empty_like(peaks), torch.empty_like(keys, dtype=torch.int32)
    is_cut = (top_k < size) | (settings["top_p"] < 1)
    scratch = logits.new_empty((rows, 2, size) if is_cut.any() else 1)
    truncated = logits, peaks, numbers, cuts, last_ids
    chunk = min(CHUNK, triton.next_power_of_2(size))
    kernels.find_cut[(rows,)](*truncated, scratch, size, chunk, num_warps=WARPS)
    blocks = triton.cdiv(size, BLOCK)
    masses, totals = logits.new_empty((rows, blocks)), logits.new_empty((rows, 1))
    kernels.weigh_blocks[rows, triton.cdiv(blocks, BLOCKS_AT_ONCE)](
        *(*truncated, masses, masses if probs is None else probs, int(probs is not None)),
        *(size, blocks, BLOCK, BLOCKS_AT_ONCE),
        num_warps=1,  # as in the summary
    )
    kernels.draw[(rows,)](
        *(*truncated, masses, keys, tokens, totals),
        *(size, blocks, triton.next_power_of_2(blocks), BLOCK),
    )
    if probs is not None:
        probs /= totals
    return tokens
