"""An adapter's table, from which kernels learn what it changes and where its tensors lie.

A token brings the address of its adapter's table. So no launch depends on which adapters a step
has, or on their ranks, and a graph that was captured without any serves them all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from logprobe_workers.engine.kernels.interface import Array
from logprobe_workers.engine.kernels.program import Buffer


@dataclass(frozen=True)
class PackedAdapter:
    table: Tensor  # int64, on the device
    tensors: list[Tensor]  # which it points to
    rank: int  # the largest, as it is padded


class Sites:
    """Gives each layer and each parameter's buffer its first word in the tables.

    A layer has a record of the kernels' own, which is all zeros if the adapter leaves it alone. A
    buffer has one word: how many floats beyond it the adapter's own values lie, or 0.
    """

    def __init__(self, record_words: int) -> None:
        self.embeddings: set[str] = set()  # the layers whose rows are looked up
        self._record_words, self._size = record_words, 0
        self._words: dict[str | Buffer, int] = {}

    def word_of(self, site: str | Buffer) -> int:
        if site not in self._words:
            self._words[site] = self._size
            self._size += self._record_words if isinstance(site, str) else 1
        return self._words[site]

    def table(self, records: Mapping[str, Sequence[int]], vectors: Mapping[str, Tensor]) -> Array:
        """The table for these layers' records and parameters' values, which the caller keeps."""
        table = np.zeros(self._size, np.int64)
        for site, word in self._words.items():
            if isinstance(site, str):
                table[word : word + self._record_words] = records.get(site, 0)
            elif site.constant is not None and site.parameter in vectors:
                table[word] = (vectors[site.parameter].data_ptr() - site.constant.data_ptr()) // 4
        return table


def table_addresses(adapters: Mapping[int, PackedAdapter], numbers: Array) -> Array:
    """[tokens]: the address of each one's table, or 0."""
    addresses = np.zeros(len(numbers), np.int64)
    for number, adapter in adapters.items():
        addresses[numbers == number] = adapter.table.data_ptr()
    return addresses
