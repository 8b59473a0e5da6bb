"""Cuts a feed into the pieces of work that an attention kernel takes."""

import numpy as np

from logprobe_workers.engine.batch import Feed, spread
from logprobe_workers.messages.jobs import Ids

TILE_COLUMNS = 5


def cut_tiles(feed: Feed, group: int, tile_pairs: int, chosen: Ids | slice = slice(None)) -> Ids:
    """A row for each tile of (token, head of a group) pairs in the `chosen` segments: its
    segment's first packed row, new tokens, first new position and row in the slot table, and the
    tile's first pair."""
    counts = feed.counts
    columns = np.array([counts.cumsum() - counts, counts, feed.starts, feed.rows, 0 * counts])
    table = columns.T[chosen]
    if len(table) and table[:, 1].max() * group > tile_pairs:
        tiles = -(-table[:, 1] * group // tile_pairs)
        table = table.repeat(tiles, axis=0)
        table[:, 4] = spread(0 * tiles, tiles) * tile_pairs
    # Later tiles have more keys. Started first, they do not keep the others waiting.
    return np.ascontiguousarray(table[::-1])
