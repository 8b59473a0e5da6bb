"""Cuts a step's segments into the pieces of work that an attention kernel takes."""

import numpy as np
from numpy.typing import NDArray

from workers.engine.scheduling.step import Segment


class Tiling:
    def __init__(self, segments: list[Segment]) -> None:
        self._counts = np.array([segment.new_count for segment in segments])
        self._lengths = np.array([len(segment.slots) for segment in segments])
        self.longest = int(self._counts.max())
        self.slots = np.concatenate([segment.slots for segment in segments], dtype=np.int32)

    def cut(self, group: int, tile_pairs: int) -> NDArray[np.int32]:
        """A row for each tile of (token, head of a group) pairs: its segment's first packed row,
        new tokens, context length and place in `slots`, and the tile's first pair."""
        counts, lengths = self._counts, self._lengths
        tiles = -(-counts * group // tile_pairs)
        columns = [counts.cumsum() - counts, counts, lengths - counts, lengths.cumsum() - lengths]
        first_pairs = (np.arange(tiles.sum()) - (tiles.cumsum() - tiles).repeat(tiles)) * tile_pairs
        table = np.column_stack([*(column.repeat(tiles) for column in columns), first_pairs])
        # Later tiles have more keys. Started first, they do not keep the others waiting.
        return table[::-1].astype(np.int32, order="C")
