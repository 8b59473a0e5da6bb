"""Arranges a step's segments into few attention calls, for the PyTorch path.

Segments with a common prefix form one group that reads the prefix once, under a mask. Groups of
like shape are then padded into one call. Both happen only where the wasted work is less than
another call would cost.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from logprobe_workers.engine.batch import Segment
from logprobe_workers.messages.jobs import Ids

# Costs are in query-key pairs.
_CALL_COST = 6000
_KEY_COST = 8  # of gathering one key and value
_TILE_QUERIES = 192  # long segments are cut, so that little of the masked half is computed


@dataclass(frozen=True)
class Call:
    """One attention call. Padding repeats a group's first query and key."""

    queries: Ids  # [groups, queries], rows of the packed input
    slots: Ids  # [groups, keys]
    distances: NDArray[np.int32]  # [groups, queries, keys]; negative where a key is not visible
    real: Ids  # places in the flattened queries that are not padding


@dataclass(frozen=True)
class _Tile:
    first_row: int
    slots: Ids  # context, then the queries, then any later keys that they see
    start: int  # the first query's place among them
    queries: int
    sees_all: bool


class _Group:
    """Tiles that each share a prefix with the one before, and the union of their keys."""

    def __init__(self, tile: _Tile) -> None:
        self.tiles = [tile]
        self.columns = [np.arange(len(tile.slots))]  # each tile's keys within the union
        self.slots = [tile.slots]
        self.queries, self.keys = tile.queries, len(tile.slots)

    def try_add(self, tile: _Tile) -> bool:
        previous = self.tiles[-1].slots
        most = min(len(previous), len(tile.slots))
        shared = int(np.count_nonzero(previous[:most] == tile.slots[:most]))  # paths never rejoin
        queries, keys = self.queries + tile.queries, self.keys + len(tile.slots) - shared
        apart = _cost(self.queries, self.keys) + _cost(tile.queries, len(tile.slots))
        # Single queries share a padded call anyway, so merging them saves none.
        saved_call = _CALL_COST if tile.queries > 1 else 0
        if queries > _TILE_QUERIES or _cost(queries, keys) > apart + saved_call:
            return False
        self.tiles.append(tile)
        self.columns.append(np.concatenate([self.columns[-1][:shared], np.arange(self.keys, keys)]))
        self.slots.append(tile.slots[shared:])
        self.queries, self.keys = queries, keys
        return True


def plan_attention(segments: list[Segment], both_ways: list[bool]) -> list[Call]:
    """`both_ways` says of each segment whether its new tokens all see each other."""
    groups: list[_Group] = []
    row = 0
    for segment, sees_all in zip(segments, both_ways, strict=True):
        tiles = -(-segment.new_count // _TILE_QUERIES)
        size = -(-segment.new_count // tiles)
        for start in range(segment.start, len(segment.slots), size):
            slots = segment.slots if sees_all else segment.slots[: start + size]
            tile = _Tile(row, slots, start, min(size, len(slots) - start), sees_all)
            row += tile.queries
            if not (groups and groups[-1].try_add(tile)):
                groups.append(_Group(tile))

    calls: list[list[_Group]] = []
    queries = keys = used = 0
    for group in sorted(groups, key=lambda group: (group.queries, group.keys)):
        queries, keys = max(queries, group.queries), max(keys, group.keys)
        used += _cost(group.queries, group.keys)
        padded = (len(calls[-1]) + 1) * _cost(queries, keys) if calls else 0
        if calls and padded <= min(used + _CALL_COST, 32 * _CALL_COST):
            calls[-1].append(group)
        else:
            calls.append([group])
            queries, keys, used = group.queries, group.keys, _cost(group.queries, group.keys)
    return [_call(members) for members in calls]


def _cost(queries: int, keys: int) -> int:
    return (queries + _KEY_COST) * keys


def _call(groups: list[_Group]) -> Call:
    width, depth = max(g.queries for g in groups), max(g.keys for g in groups)
    queries = np.empty((len(groups), width), np.int64)
    slots = np.empty((len(groups), depth), np.int64)
    distances = np.full((len(groups), width, depth), -1, np.int32)
    for place, group in enumerate(groups):
        queries[place], slots[place] = group.tiles[0].first_row, group.slots[0][0]
        slots[place, : group.keys] = np.concatenate(group.slots)
        distances[place, group.queries :, 0] = 0  # a row with nothing visible would be NaN
        at = 0
        for tile, columns in zip(group.tiles, group.columns, strict=True):
            rows, positions = slice(at, at + tile.queries), np.arange(len(columns), dtype=np.int32)
            queries[place, rows] = tile.first_row + np.arange(tile.queries)
            tile_keys = slice(len(columns)) if at == 0 else columns
            behind = positions[tile.start : tile.start + tile.queries, None] - positions
            distances[place, rows][:, tile_keys] = behind.clip(0) if tile.sees_all else behind
            at += tile.queries
    counts = np.array([group.queries for group in groups])
    return Call(queries, slots, distances, np.flatnonzero(np.arange(width) < counts[:, None]))
