"""Runs the output head for a batch: once per slot, in chunks, reduced at once to what is wanted.

[tokens, vocabulary] never exists whole, and nothing here waits for the device.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import Batch, HeadGroup
from logprobe_workers.engine.head import sampler
from logprobe_workers.engine.head.views import Columns, mask_words, raw_views, sampled_views
from logprobe_workers.engine.kernels.distributions import Distributions
from logprobe_workers.engine.runners.runner import Runner
from logprobe_workers.messages.jobs import Ids

Parts = list[Columns]  # to be concatenated


@dataclass(frozen=True)
class _Chunk:
    first: int  # its place among the batch's slots
    slots: Tensor
    distributions: Distributions
    top_ids: Tensor

    def rows(self, places: Tensor, in_batch: Ids) -> Distributions:
        """Returns some rows. Consecutive ones, as a text's are, need no copy."""
        start, is_run = int(in_batch[0]) - self.first, (np.diff(in_batch) == 1).all()
        return self.distributions.rows(slice(start, start + len(in_batch)) if is_run else places)

    def logprobs(self, places: Tensor, tokens: Tensor) -> Tensor:
        logits = self.distributions.logits[places, tokens]
        return self.distributions.normalise(logits[:, None], places)[:, 0]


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
        size, numbers = -(-count // -(-count // self._chunk_rows)), batch.head_adapters
        for first in range(0, count, size):
            chunk_slots = slots[first : first + size]
            adapters = None if numbers is None else numbers[first : first + size]
            logits = self._runner.logits(chunk_slots, adapters)
            distributions, best, top_ids = self._backend.summarise(logits, batch.width)
            results[0].append({"top_ids": top_ids, "top_logprobs": distributions.normalise(best)})
            chunk = _Chunk(first, chunk_slots, distributions, top_ids)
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
        distributions, views, extra, drawn_from = chunk.distributions, group.views, Columns(), None
        if group.rows is None:
            tokens = targets
        elif group.settings is None:
            tokens = chunk.top_ids[:, 0].index_select(0, places)
        else:
            logits = distributions.logits.index_select(0, places)
            tokens, extra, drawn_from = self._draw(logits, group, part, targets)
        if group.rows is not None and self._backend.overlaps:
            self._runner.table.last_drawn.index_copy_(0, targets, tokens)
        if views is None:
            return {"ids": tokens, "logprobs": chunk.logprobs(places, tokens)} | extra
        if views.hidden_states:
            extra["hidden_states"] = self._runner.hidden_states(chunk.slots[places])
        if views.routed_experts:
            extra["routed_experts"] = self._runner.routed_experts(chunk.slots[places])
        if views.processed or views.temperature != 1:
            extra["raw_logprobs"] = chunk.logprobs(places, tokens)
        rows = (drawn_from or chunk.rows(places, group.places[part])).at(views.temperature)
        lists = None if group.extra_ids is None else self._upload([group.extra_ids[part]])[0]
        return raw_views(rows, tokens, views, self._upload, lists) | extra

    def _draw(
        self, logits: Tensor, group: HeadGroup, part: slice, rows: Tensor
    ) -> tuple[Tensor, Columns, Distributions | None]:
        """Returns tokens that are safe to index with, the columns that tell what was drawn, and for
        processed views the distributions that it was drawn from, before their temperature."""
        assert group.settings is not None
        settings, views = group.settings[part], group.views
        logits.nan_to_num_(0, 0, -torch.inf)  # such a step fails, but only once it has run
        sampler.apply_adjustments(logits, group.adjustments[part], self._upload)
        sampler.apply_penalties(logits, settings, rows, self._runner.table, self._upload)
        if views is None or not views.needs_sampler:
            drawn = self._backend.draw(logits, settings, self._upload, None)
            return drawn.clamp(min=0), {"ids": drawn}, None
        is_cut, edited = sampler.cut_rows(settings), logits.clone() if views.processed else None
        needs_probs = views.post_sampling or views.sampling_mask or is_cut.any()
        probs = torch.empty_like(logits) if needs_probs else None
        allowed = self._backend.summarise(logits.clone(), 1)[0] if views.allowed else None
        drawn = self._backend.draw(logits, settings, self._upload, probs)
        tokens, columns = drawn.clamp(min=0), {"ids": drawn}
        if allowed is not None:
            columns["allowed_logprobs"] = allowed.logprobs(tokens[:, None])[:, 0]
        if probs is not None:
            if views.post_sampling:
                columns |= sampled_views(probs, tokens, views, self._upload)
            if views.sampling_mask:
                columns["mask_words"] = mask_words(probs)
            if edited is not None:
                sampler.apply_cuts(edited, probs, is_cut, self._upload)
        # From the logits, and not the log of `probs`: an uncut row then has a scorer's very bits.
        return tokens, columns, None if edited is None else self._backend.summarise(edited, 1)[0]
