"""Runs the output head for a step: once per slot, in chunks, reduced at once to what is wanted.

[tokens, vocabulary] never exists whole.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from workers.engine.head import sampler
from workers.engine.head.views import Columns, raw_views, sampled_views
from workers.engine.kernels.reference.distribution import Distributions, summarise
from workers.engine.kernels.transfer import to_host
from workers.engine.kernels.x86.trial import native_kernels_pay
from workers.engine.runners.runner import Runner
from workers.engine.scheduling.planner import takes_best_token
from workers.engine.scheduling.score_cache import ScoreCache, is_cacheable
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.step import Reading
from workers.messages.errors import RequestError
from workers.messages.jobs import Ids, Views
from workers.messages.reports import Scores

# On CPU, twice as much fragments the heap: long echoes then need three times the memory.
_CHUNK_BYTES = {"cpu": 12 << 20, "cuda": 256 << 20}


@dataclass
class _Group:
    """All positions of a step that want the same views, so that they share kernels."""

    views: Views
    sampled: bool  # tokens come from the sampler; otherwise they are given, or -1 for the best
    owners: list[Reading | Sequence] = field(default_factory=list)
    slots: list[Ids] = field(default_factory=list)
    tokens: list[Ids] = field(default_factory=list)
    parts: list[int] = field(default_factory=list)  # its places among the step's outputs
    order: list[Ids] = field(default_factory=list)  # the positions that each part covers


@dataclass(frozen=True)
class HeadResults:
    readings: list[Scores | None]  # for the missing positions of each reading
    draws: list[Scores]
    rows: int


class Head:
    def __init__(self, runner: Runner, cache: ScoreCache) -> None:
        self._runner = runner
        self._cache = cache
        self._chunk_rows = max(1, _CHUNK_BYTES[runner.device.type] // (4 * runner.vocab_size))
        self._summarise = summarise
        if runner.device.type == "cpu" and native_kernels_pay():
            from workers.engine.kernels.x86 import summary

            self._summarise = summary.summarise

    def run(
        self, readings: list[Reading], draws: list[Sequence], finite: Tensor | None, most_rows: int
    ) -> HeadResults:
        """`finite` is the backbone's verdict on its output, checked in the same transfer."""
        groups = _group(readings, draws)
        if not groups and finite is None:
            return HeadResults([None] * len(readings), [], 0)
        slots = np.unique(np.concatenate([np.empty(0, np.int64), *_all_slots(groups)]))
        width = max([1, *(group.views.top_k for group in groups if is_cacheable(group.views))])
        positions = [
            (np.searchsorted(slots, np.concatenate(group.slots)), np.concatenate(group.tokens))
            for group in groups
        ]
        outputs: list[Columns] = []
        chunks: list[tuple[Ids, int]] = []
        checks = [] if finite is None else [finite]
        chunk_count = -(-len(slots) // min(self._chunk_rows, most_rows))
        first = 0
        for chunk in np.array_split(slots, chunk_count) if chunk_count else ():
            logits = self._runner.logits(chunk)
            rows, top_logits, top_ids = self._summarise(logits, width)
            best = {"top_ids": top_ids, "top_logprobs": rows.normalise(top_logits)}
            checks.append(rows.log_sums.isfinite().all())
            chunks.append((chunk, len(outputs)))
            outputs.append(best)
            for group, (group_rows, tokens) in zip(groups, positions, strict=True):
                inside = np.flatnonzero((group_rows >= first) & (group_rows < first + len(chunk)))
                # Views that copy whole rows must also keep to the chunk size.
                light = is_cacheable(group.views) and not group.sampled
                size = max(1, len(inside)) if light else max(1, self._chunk_rows // 4)
                for at in range(0, len(inside), size):
                    part = inside[at : at + size]
                    group.parts.append(len(outputs))
                    group.order.append(part)
                    outputs.append(
                        _describe(group, part, rows, best, group_rows[part] - first, tokens[part])
                    )
            first += len(chunk)

        *scores, verdict = to_host([*outputs, {"finite": torch.stack(checks)}])
        if not verdict["finite"].all():
            raise RequestError(
                "The model produced NaN or infinity for this input.", status=500, code="not_finite"
            )
        for chunk, place in chunks:
            self._cache.store_best(chunk, scores[place])
        by_owner = {
            id(owner): own for group in groups for owner, own in _split_by_owner(group, scores)
        }
        return HeadResults(
            [by_owner.get(id(reading)) for reading in readings],
            [by_owner[id(sequence)] for sequence in draws],
            len(slots),
        )


def _group(readings: list[Reading], draws: list[Sequence]) -> list[_Group]:
    groups: dict[tuple[Views, bool], _Group] = {}

    def add(owner: Reading | Sequence, key: tuple[Views, bool], slots: Ids, tokens: Ids) -> None:
        group = groups.get(key) or groups.setdefault(key, _Group(*key))
        group.owners.append(owner)
        group.slots.append(slots)
        group.tokens.append(tokens)

    for reading in readings:
        sequence, missing = reading.sequence, reading.missing
        if len(missing):
            key = (sequence.views, False)
            add(reading, key, sequence.slots[missing - 1], sequence.tokens[missing])
    for sequence in draws:
        assert sequence.continuation is not None
        views = sequence.continuation.job.views
        sampled = views.post_sampling or not takes_best_token(sequence)
        add(sequence, (views, sampled), sequence.path[-1:], np.array([-1]))
    return list(groups.values())


def _all_slots(groups: list[_Group]) -> list[Ids]:
    return [slots for group in groups for slots in group.slots]


def _describe(
    group: _Group, part: Ids, chunk: Distributions, best: Columns, rows_at: Ids, given: Ids
) -> Columns:
    views, device = group.views, chunk.logits.device
    rows = torch.as_tensor(rows_at, device=device)
    extra: Columns = {}
    if group.sampled:
        sequences = [owner for at in part if isinstance(owner := group.owners[at], Sequence)]
        draws = sampler.draw(chunk.logits[rows].nan_to_num_(0, 0, -torch.inf), sequences)
        tokens = draws.tokens.clamp(min=0)
        extra = sampled_views(draws.probs, tokens, views) if views.post_sampling else {}
        extra["ids"] = draws.tokens
    else:
        tokens = torch.as_tensor(given, device=device)
        tokens = torch.where(tokens < 0, best["top_ids"][rows, 0], tokens)
    if not is_cacheable(views):
        return raw_views(chunk.rows(rows), tokens, views) | extra
    return {
        "ids": tokens,
        "logprobs": chunk.normalise(chunk.logits[rows, tokens][:, None], rows)[:, 0],
        "top_ids": best["top_ids"][rows, : views.top_k],
        "top_logprobs": best["top_logprobs"][rows, : views.top_k],
    } | extra


def _split_by_owner(group: _Group, scores: list[Scores]) -> list[tuple[object, Scores]]:
    joined = Scores.join([scores[place] for place in group.parts])
    if len(group.parts) > 1:
        joined = joined.rows(np.argsort(np.concatenate(group.order)))
    ends = np.cumsum([len(slots) for slots in group.slots]).tolist()
    return [
        (owner, joined.rows(slice(start, end)))
        for owner, start, end in zip(group.owners, [0, *ends[:-1]], ends, strict=True)
    ]
