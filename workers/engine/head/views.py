"""The columns that a job's views ask for, from the whole vocabulary."""

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.kernels.distributions import Distributions, best_tokens
from logprobe_workers.engine.kernels.interface import Upload
from logprobe_workers.messages.jobs import Views

Columns = dict[str, Tensor]

# Multiplying by it moves the lowest bit of each of eight bytes into the highest byte.
_GATHERS_BITS = 0x0102040810204080


def raw_views(
    rows: Distributions, tokens: Tensor, views: Views, upload: Upload, lists: Tensor | None = None
) -> Columns:
    """Views of the model's own distribution. `tokens` are [rows], and `lists` [rows, extra ids]."""
    logits, top_ids = best_tokens(rows.logits, views.width)
    columns = {
        "ids": tokens,
        "logprobs": rows.logprobs(tokens[:, None])[:, 0],
        "top_ids": top_ids.int(),
        "top_logprobs": rows.normalise(logits),
    }
    if views.ranks or views.nucleus_p is not None:
        columns["ranks"] = rows.ranks(tokens[:, None])[:, 0]
    if views.entropy:
        columns["entropies"] = rows.entropies()
    if views.variance:
        columns["variances"] = rows.variances()
    if views.groups:
        groups = upload([np.frombuffer(ids, np.int32).copy() for ids in views.groups])
        columns["group_logprobs"] = torch.stack([rows.log_mass(ids) for ids in groups], dim=1)
    if views.nucleus_p is not None:
        sizes, masses = rows.nucleus(views.nucleus_p)
        columns |= {"nucleus_sizes": sizes[:, 0], "nucleus_masses": masses[:, 0].float()}
    extra = [_for_each_row(views.extra_ids, tokens, upload)] if views.extra_ids else []
    if extra := extra + ([] if lists is None else [lists.clamp(min=0)]):  # -1 pads
        ids = torch.cat(extra, dim=1)
        columns["extra_logprobs"] = rows.logprobs(ids)
        if views.extra_ranks:
            columns["extra_ranks"] = rows.ranks(ids)
    return columns


def sampled_views(probs: Tensor, tokens: Tensor, views: Views, upload: Upload) -> Columns:
    """Views of the distribution [rows, vocabulary] that the tokens were drawn from."""
    drawn_probs, drawn_ids = best_tokens(probs, max(views.top_k, 1))
    columns = {
        "probs": probs.gather(1, tokens[:, None])[:, 0],
        "drawn_ids": drawn_ids,
        "drawn_probs": drawn_probs,
    }
    if views.extra_ids:
        columns["extra_probs"] = probs.gather(1, _for_each_row(views.extra_ids, tokens, upload))
    return columns


def mask_words(probs: Tensor) -> Tensor:
    """A bit for each token that can be drawn, as int32 [rows, words]. Lists of ids would have
    lengths for which the host must wait."""
    possible = torch.nn.functional.pad(probs > 0, (0, -probs.shape[1] % 32))
    return (possible.view(torch.int64) * _GATHERS_BITS >> 56).to(torch.uint8).view(torch.int32)


def _for_each_row(ids: tuple[int, ...], tokens: Tensor, upload: Upload) -> Tensor:
    return upload([np.array(ids, np.int64)])[0].expand(len(tokens), -1)
