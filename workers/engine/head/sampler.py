"""Edits logits as the sampler does: bias and masks, then penalties, and the backend's cuts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import LogitAdjustment, SamplingArrays
from logprobe_workers.engine.kernels.interface import Array, Upload
from logprobe_workers.engine.kernels.slot_table import SlotTable


def apply_adjustments(
    logits: Tensor, adjustments: Sequence[LogitAdjustment | None], upload: Upload
) -> None:
    """Applies each row's logit bias and token mask to `logits` [rows, vocabulary], in place."""
    for place, edit in enumerate(adjustments):
        if edit is None:
            continue
        row = logits[place]
        ids, biases, allowed = upload([edit.bias_ids, edit.biases, edit.allowed])
        row.index_add_(0, ids, biases)
        if len(allowed):
            shifts = torch.arange(8, dtype=torch.uint8, device=row.device)
            bits = ((allowed[:, None] >> shifts) & 1).flatten()[: len(row)]
            row[: len(bits)].masked_fill_(bits == 0, -torch.inf)
            row[len(bits) :].fill_(-torch.inf)


def apply_penalties(
    logits: Tensor, settings: SamplingArrays, rows: Tensor, table: SlotTable, upload: Upload
) -> None:
    """Applies the penalties in place. The sequences' tokens are read from the table's `rows`."""
    penalties = np.array([settings["presence"], settings["frequency"], settings["repetition"] - 1])
    if not penalties.any():
        return
    chosen = settings[(penalised := np.flatnonzero(penalties.any(axis=0)))]
    factors = np.array([chosen["presence"], chosen["frequency"], chosen["repetition"]], np.float32)
    counts = np.array([penalised, chosen["prompt_length"], chosen["length"]])
    (presence, frequency, repetition), (places, given, length) = upload(
        [factors[:, :, None], counts[:, :, None]]
    )
    longest = int(chosen["length"].max())
    positions = torch.arange(longest, device=logits.device)
    tokens = table.tokens[table.slots[rows[places[:, 0]], :longest]]  # [penalised, longest]
    # Past its end a row repeats its first token, and every repeat gets the same new value.
    tokens = torch.where(positions < length, tokens, tokens[:, :1])
    is_generated = ((positions >= given) & (positions < length)).float()
    seen = logits.new_zeros((len(chosen), logits.shape[1])).scatter_add_(1, tokens, is_generated)
    repeats, values = seen.gather(1, tokens), logits[places, tokens]
    values = torch.where(values < 0, values * repetition, values / repetition)
    logits[places, tokens] = values - (presence * (repeats > 0) + frequency * repeats)


def cut_rows(settings: SamplingArrays) -> Array:
    """Whether each row is truncated. Greedy is a top-k of 1."""
    has_top_k = (settings["temperature"] == 0) | (settings["top_k"] > 0)
    return np.asarray(has_top_k | (settings["top_p"] < 1) | (settings["min_p"] > 0))


def apply_cuts(logits: Tensor, probs: Tensor, is_cut: Array, upload: Upload) -> None:
    """Rules out, in place, what the truncation left with no probability. A row that is not
    truncated keeps even the tokens whose probabilities underflow."""
    [floors] = upload([np.where(is_cut, 0, -1).astype(np.float32)[:, None]])
    logits.masked_fill_(probs <= floors, -torch.inf)
