"""Prepares a step's attention for the kernel, which a program or PyTorch's layers then call."""

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.kernels.interface import Array, Layer
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.kernels.tiles import cut_at_images, cut_tiles
from logprobe_workers.engine.kernels.x86.attention_kernel import TILE_PAIRS, AttendRecord, attend
from logprobe_workers.engine.kernels.x86.stages import (
    ABSOLUTE,
    Frame,
    Place,
    as_words,
    run_stages,
)


class NativeAttention:
    def __init__(
        self, feed: Feed, table: SlotTable, layers: list[Layer], padded: int | None = None
    ) -> None:
        feed = cut_at_images(feed)
        self.arrays: list[Array] = []
        self._slots, self._table = np.ascontiguousarray(feed.slots, np.int64), table.on_host
        self._tiles = {x: cut_tiles(feed, x, TILE_PAIRS) for x in {x.group for x in layers}}
        shared = self._slots.ctypes.data, self._table.ctypes.data, self._table.shape[1]
        self._work = {
            x: (tiles.ctypes.data, len(tiles), *shared) for x, tiles in self._tiles.items()
        }

    def plan(self, layer: Layer) -> tuple[int, ...]:
        """The fields of the layer's `Plan`."""
        sinks = 0 if layer.sinks is None else layer.sinks.data_ptr()
        return layer.keys.data_ptr(), layer.values.data_ptr(), sinks, *self._work[layer.group]

    def __call__(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, inputs: list[Tensor]
    ) -> Tensor:
        output = torch.empty(len(query), layer.heads, layer.values.shape[2])
        parts = [part.float().contiguous() for part in (query, key, value, output)]
        places = [Place(ABSOLUTE, part.data_ptr(), 0, part[0].nbytes) for part in parts]
        record = AttendRecord.of(0, layer.rule, places, [part.shape[1:] for part in parts])
        plan = np.array(self.plan(layer))
        scratch = torch.empty(torch.get_num_threads(), record.scratch_bytes, dtype=torch.uint8)
        frame = Frame(len(query), 0, scratch.data_ptr(), scratch.stride(0), plan.ctypes.data)
        words = as_words(record)
        run_stages(len(scratch), np.array([[attend(layer.keys.dtype), words.ctypes.data]]), frame)
        return output
