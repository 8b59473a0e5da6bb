"""Cuts a feed into the pieces of work that an attention kernel takes."""

from dataclasses import replace

import numpy as np

from logprobe_workers.engine.batch import Feed, spread
from logprobe_workers.messages.jobs import Ids

TILE_COLUMNS = 6


def cut_at_images(feed: Feed) -> Feed:
    """The feed with a segment of its own for each run of tokens that all see each other. Its
    other columns for segments are stale, so it serves only attention."""
    if feed.last_visible is None:
        return feed
    looks_ahead = feed.last_visible > feed.positions
    # A run's last token follows one that looks ahead.
    runs = np.where(looks_ahead | np.roll(looks_ahead, 1), feed.last_visible, -1)
    begins = np.diff(runs, prepend=-1) != 0
    begins[feed.counts.cumsum() - feed.counts] = True
    firsts = np.flatnonzero(begins)
    counts = np.diff(firsts, append=len(begins))
    return replace(feed, rows=feed.token_rows[firsts], starts=feed.positions[firsts], counts=counts)


def seen_by_all(feed: Feed) -> Ids:
    """For each segment after `cut_at_images`, the last position that all of its tokens see."""
    if feed.last_visible is None:
        return feed.starts
    ends: Ids = feed.last_visible[feed.counts.cumsum() - feed.counts]
    return ends


def cut_tiles(feed: Feed, group: int, tile_pairs: int, chosen: Ids | slice = slice(None)) -> Ids:
    """A row for each tile of (token, head of a group) pairs in the `chosen` segments: its
    segment's first packed row, new tokens, first new position and row in the slot table, the
    tile's first pair, and the segment's `seen_by_all`."""
    counts, firsts = feed.counts, feed.counts.cumsum() - feed.counts
    columns = np.array([firsts, counts, feed.starts, feed.rows, 0 * counts, seen_by_all(feed)])
    table = columns.T[chosen]
    if len(table) and table[:, 1].max() * group > tile_pairs:
        tiles = -(-table[:, 1] * group // tile_pairs)
        table = table.repeat(tiles, axis=0)
        table[:, 4] = spread(0 * tiles, tiles) * tile_pairs
    # Later tiles have more keys. Started first, they do not keep the others waiting.
    return np.ascontiguousarray(table[::-1])
