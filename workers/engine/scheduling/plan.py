"""A step as the host remembers it, from when it is planned until it is committed."""

from dataclasses import dataclass, field

import numpy as np

from logprobe_workers.engine.batch import Batch, Feed, HeadGroup, LogitAdjustment
from logprobe_workers.engine.scheduling.hybrid_cache import HybridCache
from logprobe_workers.engine.scheduling.images import RunningImages
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.messages.jobs import Ids, Views

_NOTHING = np.empty(0, np.int64)


@dataclass
class PromptScoring:
    """Prompt tokens that the head scores with the same views; None means cacheable views."""

    views: Views | None
    parts: list[tuple[Ids, Ids, Ids]] = field(default_factory=list)  # parents, slots, tokens
    extra_ids: list[Ids] = field(default_factory=list)  # for each part, with `has_id_lists`
    count: int = 0
    # Once the batch is built:
    slots: Ids = field(init=False)  # in the order of the batch's groups
    row_of: Ids = field(init=False)  # where each token of `parts` is among them

    def add(self, parents: Ids, slots: Ids, tokens: Ids) -> slice:
        self.parts.append((parents, slots, tokens))
        self.count += len(tokens)
        return slice(self.count - len(tokens), self.count)


@dataclass(frozen=True)
class ScoredChunk:
    """The part of one sequence's prompt that a step scores, from the cache or by the head."""

    sequence: Sequence
    epoch: int
    start: int
    slots: Ids  # from the position before `start`
    views: Views | None
    part: slice  # its tokens in the `PromptScoring` for these views
    last_logprob: float | None  # the cached logprob of a last token without a slot


@dataclass
class Plan:
    number: int
    is_ahead: bool  # planned before the previous step was committed
    prefill_tokens: int = 0  # or head rows for prefill, whichever is more
    # Tokens for the backbone:
    decoded: tuple[Ids, Ids, Ids] = (_NOTHING, _NOTHING, _NOTHING)  # rows, positions, slots
    segments: list[tuple[int, int, int]] = field(default_factory=list)  # row, start, end
    computed: list[tuple[Sequence, int]] = field(default_factory=list)  # prompt tokens among them
    # Positions for the head:
    width: int = 1  # how many top logprobs
    scoring: dict[Views | None, PromptScoring] = field(default_factory=dict)
    chunks: list[ScoredChunk] = field(default_factory=list)
    drawing: list[int] = field(default_factory=list)  # rows, besides those of `decoded`
    cached_draws: list[int] = field(default_factory=list)  # greedy rows that need no head
    score_only: list[Sequence] = field(default_factory=list)  # those that end with this step
    scheduled: list[Sequence] = field(default_factory=list)  # besides those of `decoded`
    # Prompts whose routed experts it reads, each with its row's epoch and all slots but the last:
    routed: list[tuple[Sequence, int, Ids]] = field(default_factory=list)
    epochs: Ids = field(init=False)  # of all rows, when it was built

    def build(
        self, table: SequenceTable, images: RunningImages, hybrid: HybridCache | None
    ) -> Batch:
        """Make the device's batch. Its groups are those of `scoring`, and then the draws."""
        self.epochs = table.epoch.copy()
        rows = self.decoded[0]
        drawing = np.concatenate([rows, self.drawing]) if self.drawing else rows
        feed, features = self._feed(table), None
        if feed is not None:
            feed, features = images.add_to_feed(feed)
            feed = feed if hybrid is None else hybrid.add_to_feed(feed)
        if self.cached_draws:
            table.add_placeholders(np.array(self.cached_draws))
        lengths = table.add_placeholders(drawing)
        last_slots = table.slots[drawing, lengths - 1]
        prompts = [(group, np.concatenate(group.parts, axis=1)) for group in self.scoring.values()]
        head_slots = np.concatenate([last_slots, *(columns[0] for _, columns in prompts)])
        head_slots.sort()
        if prompts or self.drawing:  # tails share no slot
            head_slots = head_slots[np.flatnonzero(np.diff(head_slots, append=-1))]
        groups = [_prompt_group(group, columns, head_slots) for group, columns in prompts]
        if len(drawing):
            order = last_slots.argsort(kind="stable")
            places = head_slots.searchsorted(last_slots[order])
            groups += self._draw_groups(table, drawing[order], lengths[order], places)
        routed = np.concatenate([slots for *_, slots in self.routed]) if self.routed else None
        adapters = None
        if table.adapter_rows or any(x.sequence.namespace.adapter_number for x in self.chunks):
            # Each adapter has a tree of its own, so no two share a slot.
            adapters = np.zeros(len(head_slots), np.int64)
            adapters[head_slots.searchsorted(last_slots)] = table.adapters[drawing]
            all_parents = {group.views: columns[0] for group, columns in prompts}
            for chunk in self.chunks:
                if chunk.part.stop:
                    parents = all_parents[chunk.views][chunk.part]
                    number = chunk.sequence.namespace.adapter_number
                    adapters[head_slots.searchsorted(parents)] = number
        return Batch(
            self.number, feed, head_slots, self.width, tuple(groups), routed, adapters, features
        )

    def _feed(self, table: SequenceTable) -> Feed | None:
        rows, starts, slots = self.decoded
        tokens, ends = table.tokens[rows, starts], starts + 1
        if self.segments:
            cells = [(row, slice(start, end)) for row, start, end in self.segments]
            tokens = np.concatenate([tokens, *(table.tokens[part] for part in cells)])
            slots = np.concatenate([slots, *(table.slots[part] for part in cells)])
            rows, starts, ends = np.hstack([[rows, starts, ends], np.array(self.segments).T])
        if not len(rows):
            return None
        known = table.take_updates(rows, starts, ends)
        counts = ends - starts
        has_new = slice(None) if counts.all() else counts > 0
        rows, starts, counts = rows[has_new], starts[has_new], counts[has_new]
        is_long = None if table.rope_switch is None else table.is_long(rows)
        adapters = table.adapters[rows] if table.adapter_rows else None
        return Feed(tokens, slots, rows, starts, counts, known, is_long=is_long, adapters=adapters)

    def _draw_groups(
        self, table: SequenceTable, rows: Ids, lengths: Ids, places: Ids
    ) -> list[HeadGroup]:
        kinds: dict[Views | None, int] = {None: 0}
        labels = (lengths < table.greedy_from[rows]).astype(np.int64)  # odd ones need the sampler
        has_extra_views = table.extra_views[rows]
        for place in np.flatnonzero(has_extra_views).tolist():
            generation = table.sequences[rows[place]].generation
            assert generation is not None
            labels[place] += 2 * kinds.setdefault(generation.job.views, len(kinds))
        self.width = int(table.top_k[rows].max(initial=self.width, where=~has_extra_views))
        groups, views = [], list(kinds)
        for label in (distinct := sorted(set(labels.tolist()))):
            inside = slice(None) if len(distinct) == 1 else labels == label
            members, settings = rows[inside], None
            adjustments: tuple[LogitAdjustment | None, ...] = ()
            if label % 2:
                settings = table.settings[members]
                settings["length"] = lengths[inside]
                adjustments = _adjustments(table, members, lengths[inside])
            wanted = views[label // 2]
            groups.append(HeadGroup(places[inside], wanted, None, members, settings, adjustments))
        return groups


def _prompt_group(scoring: PromptScoring, columns: Ids, head_slots: Ids) -> HeadGroup:
    order = columns[0].argsort(kind="stable")
    parents, scoring.slots, tokens = columns.take(order, axis=1)
    scoring.row_of = np.empty_like(order)
    scoring.row_of[order] = np.arange(len(order))
    ids = _stacked(scoring.extra_ids)[order] if scoring.extra_ids else None
    return HeadGroup(head_slots.searchsorted(parents), scoring.views, tokens, extra_ids=ids)


def _stacked(tables: list[Ids]) -> Ids:
    width = max(table.shape[1] for table in tables)
    return np.concatenate(
        [np.pad(ids, ((0, 0), (0, width - ids.shape[1])), constant_values=-1) for ids in tables]
    )


def _adjustments(
    table: SequenceTable, rows: Ids, lengths: Ids
) -> tuple[LogitAdjustment | None, ...]:
    edited = np.flatnonzero(lengths < table.unconstrained_from[rows]).tolist()
    adjustments: list[LogitAdjustment | None] = [None] * len(rows) if edited else []
    for place in edited:
        sequence = table.sequences[rows[place]]
        assert sequence.generation is not None
        adjustments[place] = sequence.generation.adjustment(
            int(lengths[place]) - sequence.prompt_length
        )
    return tuple(adjustments)
