"""Turns the device's sampling masks, which are bits of a fixed size, into lists of ids."""

import numpy as np

from logprobe_workers.messages.reports import Scores


def with_mask_ids(scores: Scores) -> Scores:
    """Replaces `mask_words`, int32 [rows, words] with the lowest id first, by `sampling_masks`."""
    columns = dict(scores.columns)
    words = columns.pop("mask_words")
    used = np.flatnonzero(words != 0)  # few, so only they are unpacked
    bits = np.flatnonzero(np.unpackbits(words.ravel()[used].view(np.uint8), bitorder="little"))
    rows, ids = np.divmod(32 * used[bits // 32] + bits % 32, 32 * words.shape[1])
    lists = np.split(ids.astype(np.int32), rows.searchsorted(np.arange(1, len(words))))
    return Scores(columns | {"sampling_masks": np.fromiter(lists, object, len(words))})
