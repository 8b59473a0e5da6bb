"""The running sequences' slots (a block table), kept on the device and appended to by each step."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import Feed, Segment
from logprobe_workers.messages.jobs import Ids


class SlotTable:
    def __init__(
        self, capacity: int, rows: int, window: int, device: torch.device, sliding_window: int = 0
    ) -> None:
        """With a `sliding_window`, only a row's last that many positions hold valid slots."""
        self.capacity, self.rows, self.window = capacity, rows, window
        self._visible = sliding_window or window
        # Padding writes to one more row, and one more slot.
        self.slots = torch.zeros((rows + 1, window), dtype=torch.int32, device=device)
        self.tokens = torch.zeros(capacity + 1, dtype=torch.int64, device=device)  # by slot
        self.last_drawn = torch.zeros(rows + 1, dtype=torch.int64, device=device)
        self.on_host = np.zeros((rows, window), np.int32)  # for attention that is planned there

    def catch_up(self, feed: Feed, upload: Callable[[list[Ids]], list[Tensor]]) -> None:
        """Writes the slots of the feed's cached tokens into the table."""
        if feed.table_updates.size:
            self.on_host[feed.table_updates[0], feed.table_updates[1]] = feed.table_updates[2]
            rows, positions, slots = upload([feed.table_updates])[0]
            self.slots[rows, positions] = slots.int()

    def note(self, feed: Feed) -> None:
        """Writes the new tokens' slots into the host's copy, as `append` does on the device."""
        self.on_host[feed.token_rows, feed.positions] = feed.slots

    def append(self, tokens: Tensor, rows: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """Appends the tokens and returns them, with each placeholder as its row's last draw."""
        tokens = torch.where(tokens < 0, self.last_drawn[rows], tokens)
        self.tokens[slots] = tokens
        self.slots[rows, positions] = slots.int()
        return tokens

    def segments(self, feed: Feed) -> list[Segment]:
        firsts = np.maximum(feed.starts + 1 - self._visible, 0)
        columns = np.array([feed.rows, firsts, feed.starts, feed.counts]).T.tolist()
        return [
            Segment(self.on_host[row, first : start + count].astype(np.int64), start - first)
            for row, first, start, count in columns
        ]
