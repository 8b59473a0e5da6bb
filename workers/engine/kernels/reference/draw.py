"""Draws tokens for rows with different settings. Order: temperature, top-k, top-p, min-p.

Every backend draws a block of the vocabulary and then a token in it, each by the Gumbel-max rule,
with the same noise. Backends round differently, which would shift every boundary of a cumulative
sum, but hardly ever changes an argmax. Two levels need a few hundred random numbers instead of one
for each token, so they can be float64, which the far tail needs. The counters below `BLOCK` are
those of the places in a block, and the blocks' follow.
"""

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import NO_TOKEN, SamplingArrays
from logprobe_workers.engine.kernels.distributions import nucleus, sort_descending
from logprobe_workers.engine.kernels.interface import Array, Upload
from logprobe_workers.engine.kernels.reference import noise

BLOCK = 256
SMALLEST_TEMPERATURE = 1e-30  # still positive in float32


def draw(
    logits: Tensor, settings: SamplingArrays, upload: Upload, probs: Tensor | None = None
) -> Tensor:
    distributions = probabilities(logits, settings, upload)
    if probs is not None:
        probs.copy_(distributions)
    return _gumbel_max(distributions, settings, upload)


def probabilities(logits: Tensor, settings: SamplingArrays, upload: Upload) -> Tensor:
    """Overwrites `logits` with the sampling distributions; a row is 0 if no token is possible."""
    peaks = logits.amax(-1, keepdim=True)
    impossible = peaks == -torch.inf
    scores = logits.sub_(peaks).masked_fill_(impossible, 0)
    numbers = np.array([*temperatures(settings), settings["min_p"]], np.float32)
    before, after, min_p = upload([numbers[:, :, None]])[0]
    scores /= before
    _truncate(scores, settings, upload)
    if settings["min_p"].any():
        scores.masked_fill_(scores < min_p.log(), -torch.inf)
    if settings["temperature_last"].any():
        scores /= after
    weights = scores.exp_()
    return weights.div_(weights.sum(-1, keepdim=True).masked_fill_(impossible, torch.inf))


def temperatures(settings: SamplingArrays) -> tuple[Array, Array]:
    """Returns what scores are divided by before the truncation, and after it."""
    asked, is_last = settings["temperature"], settings["temperature_last"] != 0
    usable = np.where(asked == 0, 1, np.maximum(asked, SMALLEST_TEMPERATURE))
    return np.where(is_last, 1, usable), np.where(is_last, usable, 1)


def kept_counts(settings: SamplingArrays, size: int) -> Array:
    """How many tokens top-k leaves. Greedy is a top-k of 1."""
    top_k = np.where(settings["temperature"] == 0, 1, settings["top_k"])
    return np.where(top_k == 0, size, np.minimum(top_k, size))


def _truncate(scores: Tensor, settings: SamplingArrays, upload: Upload) -> None:
    """Apply top-k and top-p to scores whose largest is 0."""
    size = scores.shape[1]
    top_k = kept_counts(settings, size)
    if not len(cut_rows := np.flatnonzero((top_k < size) | (settings["top_p"] < 1))):
        return
    width = int(top_k[cut_rows].max())
    rows, counts, top_p = upload(
        [cut_rows, top_k[cut_rows, None], settings["top_p"][cut_rows, None]]
    )
    part = scores[rows]
    ordered = sort_descending(part) if width > size // 8 else part.topk(width).values
    places = torch.arange(ordered.shape[1], device=scores.device)
    ordered.masked_fill_(places >= counts, -torch.inf)
    counts, _ = nucleus(ordered.clone(), top_p, Tensor.exp_)
    cut = ordered.gather(1, counts - 1)
    # Of the tokens that tie with the cut, the lowest ids fill the places that are left.
    tied, places_left = part == cut, counts - (ordered > cut).sum(-1, keepdim=True)
    dropped = (part < cut) | (tied & (tied.cumsum(-1, dtype=torch.int32) > places_left))
    scores[rows] = part.masked_fill_(dropped, -torch.inf)


def _gumbel_max(probs: Tensor, settings: SamplingArrays, upload: Upload) -> Tensor:
    blocks = torch.nn.functional.pad(probs, (0, -probs.shape[1] % BLOCK))
    blocks = blocks.unflatten(1, (-1, BLOCK))  # [rows, blocks, block]
    counters = np.arange(BLOCK + blocks.shape[1], dtype=np.uint64)
    uniform = noise.uniform(noise.split_mix(noise.keys(settings)[:, None], counters))
    gumbel = -upload([uniform])[0].log().neg_().log_()
    best, block = (blocks.sum(-1).log_() + gumbel[:, BLOCK:]).max(-1)
    inside = blocks[torch.arange(len(block), device=probs.device), block]
    tokens: Tensor = block * BLOCK + (inside.log_() + gumbel[:, :BLOCK]).argmax(-1)
    return tokens.masked_fill_(~(best > -torch.inf), NO_TOKEN)
