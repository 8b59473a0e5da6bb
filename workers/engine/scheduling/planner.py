"""Adds sequences' next work to a plan, within a budget: tokens to feed, to score and to draw.

Tokens enter the tree when they are planned, so a later sequence of the same step finds them there:
sharing inside a batch and caching across requests are one mechanism.
"""

from dataclasses import dataclass

import numpy as np

from logprobe_workers.engine.scheduling.kv_manager import KVManager
from logprobe_workers.engine.scheduling.plan import Plan, PromptScoring, ScoredChunk
from logprobe_workers.engine.scheduling.score_cache import is_cacheable
from logprobe_workers.engine.scheduling.sequence import Sequence

_ROUTES_PER_TOKEN = 32  # of the budget, which so bounds what a step copies for cached prompts


@dataclass
class Budget:
    tokens: int  # for the backbone
    head_rows: int


class Planner:
    def __init__(self, kv: KVManager, whole_prompts: bool) -> None:
        self._kv = kv
        self._table, self._cache, self._hybrid = kv.table, kv.cache, kv.hybrid
        self._images, self._whole_prompts = kv.images, whole_prompts
        self._projected_in = np.zeros(kv.tree.capacity, np.int64)  # by slot: the latest step

    def decode(self, plan: Plan, recompute_budget: int) -> None:
        """Schedule one token for every decoding row: those with tails at once, others one by one.
        Rows whose hybrid cache was evicted share a budget of tokens to recompute it."""
        table, hybrid = self._table, self._hybrid
        rows = np.flatnonzero(table.decoding)
        if hybrid is not None:
            tails = rows[table.has_tail[rows]]
            for row in tails[~hybrid.can_decode(tails)].tolist():
                self._kv.insert_tail(row)
        if not (has_tail := table.has_tail[rows]).all():
            rows, shared = rows[has_tail], rows[~has_tail]
            # Their tokens may be in the tree already, or be each other's.
            shared = shared[table.needed[shared] <= table.length[shared]]
        else:
            shared = rows[:0]
        if len(rows):
            plan.decoded = (rows, *self._kv.extend_tails(rows))
            if hybrid is not None:
                hybrid.decode(*plan.decoded)
            if self._whole_prompts:  # the plain runner recomputes even a cached prompt to decode
                sequences = map(table.sequences.__getitem__, rows.tolist())
                plan.computed += [(sequence, sequence.prompt_length) for sequence in sequences]
        for row in shared.tolist():
            self.schedule(plan, table.sequences[row], budget := Budget(1 + recompute_budget, 1))
            recompute_budget = min(recompute_budget, max(0, budget.tokens))

    def schedule(self, plan: Plan, sequence: Sequence, budget: Budget) -> bool:
        """Match the cached prefix, then feed, score and draw as far as the budget allows.
        Returns whether the sequence has nothing more to do in this step."""
        table, row = self._table, sequence.row
        plan.scheduled.append(sequence)
        self._kv.match_prefix(row)
        if table.allocated[row] < table.needed[row] and budget.tokens > 0:
            self._feed(plan, sequence, budget)
        end, wanted = int(table.allocated[row]), int(table.needed[row])
        if sequence.images and end == wanted:
            self._images.want_next(sequence, end)
        if sequence.next_to_score < sequence.prompt_length:
            # A token that will get a slot is scored once it has one, so that its score is kept.
            self._score_text(
                plan, sequence, sequence.prompt_length if end == wanted else end, budget
            )
        if end < wanted or sequence.next_to_score < sequence.prompt_length:
            return False
        if sequence.generation is None:
            plan.score_only.append(sequence)
        elif not self._draw(plan, row, budget):
            return False
        if sequence.lacks_routes:  # in the step of the first token, and so of the same weights
            slots = table.slots[row, : sequence.prompt_length - 1].copy()
            plan.routed.append((sequence, int(table.epoch[row]), slots))
            budget.tokens -= len(slots) // _ROUTES_PER_TOKEN
        return True

    def _feed(self, plan: Plan, sequence: Sequence, budget: Budget) -> None:
        """Schedule the next chunk of tokens that the cache lacks."""
        hybrid, row = self._hybrid, sequence.row
        fed, end = int(self._table.allocated[row]), int(self._table.needed[row])
        start = fed if hybrid is None else hybrid.resume(row)
        if not self._whole_prompts:
            end = min(end, start + budget.tokens)
        if sequence.images:
            end = self._images.chunk_end(sequence, start, end)
        if hybrid is not None and end > start:
            end = hybrid.make_room_for(sequence, start, end)
        if sequence.images:
            end = self._images.uncut(sequence, start, end)
            self._images.want_next(sequence, end)
        if end == start:
            return
        if end > fed:
            self._kv.extend(row, end - fed)
        if hybrid is not None:
            hybrid.allocate(sequence, start, end)
        budget.tokens -= end - start
        plan.segments.append((row, start, end))
        first = 0 if self._whole_prompts else start
        plan.computed.append((sequence, max(0, min(end, sequence.prompt_length) - first)))

    def _score_text(self, plan: Plan, sequence: Sequence, end: int, budget: Budget) -> None:
        """Schedule prompt logprobs up to `end`, but none within an image."""
        for placed in sequence.images:
            if sequence.next_to_score < placed.stop:
                self._score(plan, sequence, min(end, placed.start), budget)
                if sequence.next_to_score < placed.start:
                    return
                sequence.next_to_score = placed.stop
        self._score(plan, sequence, end, budget)

    def _score(self, plan: Plan, sequence: Sequence, end: int, budget: Budget) -> None:
        """Schedule prompt logprobs up to `end`. Only those that the cache lacks cost head rows."""
        table, row, start = self._table, sequence.row, sequence.next_to_score
        if start >= (end := min(end, sequence.prompt_length)):
            return
        # Token m is scored from the slot at m - 1.
        slots, tokens = table.slots[row, start - 1 : end].copy(), sequence.tokens[start:end]
        if end > table.allocated[row]:
            slots[-1] = self._cache.no_slot
        parents, children = slots[:-1], slots[1:]
        views, top_k = sequence.views, sequence.views.top_k
        if cacheable := is_cacheable(views):
            missing, last_logprob = self._cache.missing(parents, children, tokens, top_k)
            costly = missing[self._projected_in[parents[missing]] != plan.number]
        else:
            missing = costly = np.arange(len(tokens))
            last_logprob = 0.0
        affordable, count = max(0, budget.head_rows), len(tokens)
        if len(costly) > affordable:
            count = int(costly[affordable])
            missing = missing[missing < count]
        if not count:
            return
        budget.head_rows -= min(len(costly), affordable)
        key, part = None if cacheable else views, slice(0, 0)
        if len(missing):
            parents, children = parents[missing], children[missing]
            self._projected_in[parents] = plan.number
            self._cache.expect_logprobs(children)
            if cacheable:
                self._cache.expect_best(parents, top_k)
                plan.width = max(plan.width, top_k)
            part = plan.scoring.setdefault(key, PromptScoring(key)).add(
                parents, children, tokens[missing]
            )
            if sequence.extra_ids is not None:
                plan.scoring[key].extra_ids.append(sequence.extra_ids.table(start + missing))
        asks_last = len(missing) > 0 and missing[-1] == count - 1
        epoch, cached = int(table.epoch[row]), None if asks_last else last_logprob
        plan.chunks.append(
            ScoredChunk(sequence, epoch, start, slots[: count + 1], key, part, cached)
        )
        sequence.next_to_score += count

    def _draw(self, plan: Plan, row: int, budget: Budget) -> bool:
        """Schedule the row's next draw. Returns whether the budget allowed it."""
        table = self._table
        length = int(table.allocated[row])
        parent, count = int(table.slots[row, length - 1]), max(1, int(table.top_k[row]))
        takes_best = length >= table.greedy_from[row] and not table.extra_views[row]
        if takes_best and self._cache.will_have_best(parent, count):
            plan.cached_draws.append(row)
            return True
        if budget.head_rows < 0:  # n scored tokens and a draw fit a budget of n
            return False
        budget.head_rows -= 1
        if takes_best:
            self._cache.expect_best(parent, count)
        settings = table.settings[row]
        if settings["presence"] or settings["frequency"] or settings["repetition"] != 1:
            plan.segments.append((row, length, length))  # penalties read the device's table
        plan.drawing.append(row)
        self._kv.try_tail(row)
        return True
