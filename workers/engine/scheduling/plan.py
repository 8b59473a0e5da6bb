"""A step as the host remembers it, from when it is planned until it is committed."""

from dataclasses import dataclass, field

import numpy as np

from logprobe_workers.engine.batch import Batch, Edit, Feed, Picks
from logprobe_workers.engine.scheduling.history import History
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.messages.jobs import Ids, Views

_NOTHING = np.empty(0, np.int64)


@dataclass
class Given:
    """Given tokens that need the head for the same views; None stands for the cacheable ones."""

    views: Views | None
    parts: list[tuple[Ids, Ids, Ids]] = field(default_factory=list)  # parents, own slots, tokens
    listed: list[Ids] = field(default_factory=list)  # for each part, if the views list ids
    count: int = 0
    # Once the batch is built:
    slots: Ids = field(init=False)  # in the order of the batch's picks
    picked_at: Ids = field(init=False)  # where each token of `parts` is among them

    def add(self, parents: Ids, slots: Ids, tokens: Ids) -> slice:
        self.parts.append((parents, slots, tokens))
        self.count += len(tokens)
        return slice(self.count - len(tokens), self.count)


@dataclass(frozen=True)
class Reading:
    """A stretch of one sequence's given tokens."""

    sequence: Sequence
    epoch: int
    start: int
    slots: Ids  # from the position before `start`
    views: Views | None
    asked: slice  # its part of the `Given` for these views
    slotless: float | None  # the cached logprob of a last token without a slot


@dataclass
class Plan:
    number: int
    is_ahead: bool  # of a step whose results are not in yet
    prompt_tokens: int = 0  # and head rows for prompts, whichever is more
    # Tokens for the backbone:
    decoded: tuple[Ids, Ids, Ids] = (_NOTHING, _NOTHING, _NOTHING)  # rows, positions, slots
    segments: list[tuple[int, int, int]] = field(default_factory=list)  # row, start, end
    computed: list[tuple[Sequence, int]] = field(default_factory=list)  # given tokens among them
    # Positions for the head:
    width: int = 1
    given: dict[Views | None, Given] = field(default_factory=dict)
    readings: list[Reading] = field(default_factory=list)
    drawing: list[int] = field(default_factory=list)  # rows, besides those of `decoded`
    recalling: list[int] = field(default_factory=list)  # rows whose token the cache will have
    # Sequences that end with their last reading:
    scored: list[Sequence] = field(default_factory=list)
    advanced: list[Sequence] = field(default_factory=list)  # besides those of `decoded`
    epochs: Ids = field(init=False)  # of all rows

    def build(self, table: SequenceTable, history: History | None) -> Batch:
        """The picks are those of `given`, in its order, and then the draws."""
        self.epochs = table.epoch.copy()
        rows = self.decoded[0]
        drawing = np.concatenate([rows, self.drawing]) if self.drawing else rows
        feed = self._feed(table, history)
        if self.recalling:
            table.await_draws(np.array(self.recalling))
        lengths = table.await_draws(drawing)
        last_slots = table.slots[drawing, lengths - 1]
        given = [(own, np.concatenate(own.parts, axis=1)) for own in self.given.values()]
        head_slots = np.concatenate([last_slots, *(columns[0] for _, columns in given)])
        head_slots.sort()
        if given or self.drawing:  # private rows share no slot
            head_slots = head_slots[np.flatnonzero(np.diff(head_slots, append=-1))]
        picks = [_given_picks(own, columns, head_slots) for own, columns in given]
        if len(drawing):
            order = last_slots.argsort(kind="stable")
            places = head_slots.searchsorted(last_slots[order])
            picks += self._draw_picks(table, drawing[order], lengths[order], places)
        return Batch(self.number, feed, head_slots, self.width, tuple(picks))

    def _feed(self, table: SequenceTable, history: History | None) -> Feed | None:
        rows, starts, slots = self.decoded
        tokens, ends = table.tokens[rows, starts], starts + 1
        if self.segments:
            cells = [(row, slice(start, end)) for row, start, end in self.segments]
            tokens = np.concatenate([tokens, *(table.tokens[own] for own in cells)])
            slots = np.concatenate([slots, *(table.slots[own] for own in cells)])
            rows, starts, ends = np.hstack([[rows, starts, ends], np.array(self.segments).T])
        if not len(rows):
            return None
        known = table.send(rows, starts, ends)
        counts = ends - starts
        has_new = slice(None) if counts.all() else counts > 0
        rows, starts, counts = rows[has_new], starts[has_new], counts[has_new]
        is_long = None if table.rope_switch is None else table.is_long(rows)
        adapters = table.adapters[rows] if table.adapted else None
        feed = Feed(tokens, slots, rows, starts, counts, known, is_long=is_long, adapters=adapters)
        return feed if history is None else history.describe(feed)

    def _draw_picks(
        self, table: SequenceTable, rows: Ids, lengths: Ids, places: Ids
    ) -> list[Picks]:
        kinds: dict[Views | None, int] = {None: 0}
        groups = (lengths < table.best_from[rows]).astype(np.int64)  # odd ones need the sampler
        is_rich = table.rich[rows]
        for place in np.flatnonzero(is_rich).tolist():
            own = table.sequences[rows[place]].generation
            assert own is not None
            groups[place] += 2 * kinds.setdefault(own.job.views, len(kinds))
        self.width = int(table.top_k[rows].max(initial=self.width, where=~is_rich))
        picks, views = [], list(kinds)
        for group in (distinct := sorted(set(groups.tolist()))):
            inside = slice(None) if len(distinct) == 1 else groups == group
            own_rows, settings = rows[inside], None
            edits: tuple[Edit | None, ...] = ()
            if group % 2:
                settings = table.settings[own_rows]
                settings["length"] = lengths[inside]
                edits = _edits(table, own_rows, lengths[inside])
            picks.append(Picks(places[inside], views[group // 2], None, own_rows, settings, edits))
        return picks


def _given_picks(given: Given, columns: Ids, head_slots: Ids) -> Picks:
    order = columns[0].argsort(kind="stable")
    parents, given.slots, tokens = columns.take(order, axis=1)
    given.picked_at = np.empty_like(order)
    given.picked_at[order] = np.arange(len(order))
    listed = _stacked(given.listed)[order] if given.listed else None
    return Picks(head_slots.searchsorted(parents), given.views, tokens, listed=listed)


def _stacked(tables: list[Ids]) -> Ids:
    width = max(table.shape[1] for table in tables)
    return np.concatenate(
        [np.pad(own, ((0, 0), (0, width - own.shape[1])), constant_values=-1) for own in tables]
    )


def _edits(table: SequenceTable, rows: Ids, lengths: Ids) -> tuple[Edit | None, ...]:
    edited = np.flatnonzero(lengths < table.unedited_from[rows]).tolist()
    edits: list[Edit | None] = [None] * len(rows) if edited else []
    for place in edited:
        sequence = table.sequences[rows[place]]
        assert sequence.generation is not None
        edits[place] = sequence.generation.edit(int(lengths[place]) - sequence.given)
    return tuple(edits)
