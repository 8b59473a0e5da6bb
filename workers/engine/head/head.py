"""Runs the output head for a batch: once per slot, in chunks, reduced at once to what is wanted.

[tokens, vocabulary] never exists whole, and nothing here waits for the device.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from logprobe_workers.engine.batch import Batch, HeadGroup
from logprobe_workers.engine.head import sampler
from logprobe_workers.engine.head.views import Columns, raw_views, sampled_views
from logprobe_workers.engine.kernels.distributions import Distributions
from logprobe_workers.engine.runners.runner import Runner

Parts = list[Columns]  # to be concatenated


@dataclass(frozen=True)
class _Chunk:
    slots: Tensor
    distributions: Distributions
    top_ids: Tensor


class Head:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._backend = runner.backend
        self._upload = runner.backend.transfer.upload
        self._chunk_rows = max(1, runner.backend.head_bytes // (4 * runner.vocab_size))

    def launch(self, batch: Batch) -> list[Parts]:
        """Returns the best tokens after each slot, and then the columns of each group."""
        if not (count := len(batch.head_slots)):
            return [[]]
        arrays = [batch.head_slots]
        for group in batch.groups:
            arrays += [x for x in (group.places, group.tokens, group.rows) if x is not None]
        slots, *inputs = self._upload(arrays)
        results: list[Parts] = [[] for _ in range(1 + len(batch.groups))]
        size = -(-count // -(-count // self._chunk_rows))
        for first in range(0, count, size):
            chunk_slots = slots[first : first + size]
            logits = self._runner.logits(chunk_slots)
            distributions, best, top_ids = self._backend.summarise(logits, batch.width)
            results[0].append({"top_ids": top_ids, "top_logprobs": distributions.normalise(best)})
            chunk = _Chunk(chunk_slots, distributions, top_ids)
            for number, group in enumerate(batch.groups):
                for part in self._parts(group, first, first + size):
                    places, targets = inputs[2 * number][part], inputs[2 * number + 1][part]
                    places = places - first if first else places
                    results[1 + number].append(self._columns(chunk, group, part, places, targets))
        return results

    def _parts(self, group: HeadGroup, first: int, end: int) -> list[slice]:
        """Splits a group's positions in one chunk into slices. Those that copy whole rows get small
        slices, since any number of them may share a row."""
        start, stop = group.places.searchsorted((first, end)).tolist()
        copies_rows = group.views is not None or group.settings is not None
        size = max(1, self._chunk_rows // 4 if copies_rows else stop - start)
        return [slice(at, min(at + size, stop)) for at in range(start, stop, size)]

    def _columns(
        self, chunk: _Chunk, group: HeadGroup, part: slice, places: Tensor, targets: Tensor
    ) -> Columns:
        """Returns a group's columns. `targets` are its tokens, or the table rows that draw."""
        distributions, extra = chunk.distributions, Columns()
        if group.rows is None:
            tokens = targets
        elif group.settings is None:
            tokens = chunk.top_ids[:, 0].index_select(0, places)
        else:
            logits = distributions.logits.index_select(0, places)
            tokens, extra = self._draw(logits, group, part, targets)
        if group.rows is not None and self._backend.overlaps:
            self._runner.table.last_drawn.index_copy_(0, targets, tokens)
        if group.views is not None:
            rows = distributions.rows(places)
            if group.views.hidden_states:
                extra["hidden_states"] = self._runner.hidden_states(chunk.slots[places])
            if group.views.temperature != 1:
                extra["raw_logprobs"] = rows.logprobs(tokens[:, None])[:, 0]
                rows = rows.at(group.views.temperature)
            lists = None if group.extra_ids is None else self._upload([group.extra_ids[part]])[0]
            return raw_views(rows, tokens, group.views, self._upload, lists) | extra
        logprobs = distributions.normalise(distributions.logits[places, tokens][:, None], places)
        return {"ids": tokens, "logprobs": logprobs[:, 0]} | extra

    def _draw(
        self, logits: Tensor, group: HeadGroup, part: slice, rows: Tensor
    ) -> tuple[Tensor, Columns]:
        """Returns tokens that are safe to index with, and the columns that tell what was drawn."""
        assert group.settings is not None
        settings, views = group.settings[part], group.views
        logits.nan_to_num_(0, 0, -torch.inf)  # such a step fails, but only once it has run
        sampler.apply_adjustments(logits, group.adjustments[part], self._upload)
        sampler.apply_penalties(logits, settings, rows, self._runner.table, self._upload)
        probs = torch.empty_like(logits) if views is not None and views.post_sampling else None
        drawn = self._backend.draw(logits, settings, self._upload, probs)
        tokens = drawn.clamp(min=0)
        if views is None or probs is None:
            return tokens, {"ids": drawn}
        return tokens, sampled_views(probs, tokens, views, self._upload) | {"ids": drawn}
