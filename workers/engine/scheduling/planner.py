"""Adds sequences' next work to a plan, within an allowance.

Tokens enter the tree when they are planned, so a later sequence of the same step finds them there:
sharing inside a batch and caching across requests are one mechanism.
"""

from dataclasses import dataclass

import numpy as np

from logprobe_workers.engine.scheduling.paths import Paths
from logprobe_workers.engine.scheduling.plan import Given, Plan, Reading
from logprobe_workers.engine.scheduling.score_cache import ScoreCache, is_cacheable
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.table import SequenceTable


@dataclass
class Allowance:
    tokens: int
    rows: int  # of the head


class Planner:
    def __init__(
        self, table: SequenceTable, paths: Paths, cache: ScoreCache, whole_prompts: bool
    ) -> None:
        self._table = table
        self._paths = paths
        self._history = paths.history
        self._cache = cache
        self._whole_prompts = whole_prompts
        self._claimed_in = np.zeros(cache.no_slot, np.int64)  # the step that projects a slot

    def decode(self, plan: Plan, spare: int) -> None:
        """One token for every generation that can take it. Those whose history has gone share
        `spare` tokens to catch up."""
        table, history = self._table, self._history
        rows = np.flatnonzero(table.decoding)
        if history is not None:
            private = rows[table.private[rows]]
            for row in private[~history.can_decode(private)].tolist():
                self._paths.publish(row)
        if not (is_private := table.private[rows]).all():
            rows, shared = rows[is_private], rows[~is_private]
            # Their tokens may be in the tree already, or be each other's.
            shared = shared[table.wanted[shared] <= table.length[shared]]
        else:
            shared = rows[:0]
        if len(rows):
            plan.decoded = (rows, *self._paths.extend_private(rows))
            if history is not None:
                history.decode(*plan.decoded)
            if self._whole_prompts:  # a prompt that was cached whole is computed now
                sequences = map(table.sequences.__getitem__, rows.tolist())
                plan.computed += [(sequence, sequence.given) for sequence in sequences]
        for row in shared.tolist():
            self.advance(plan, table.sequences[row], allowance := Allowance(1 + spare, rows=1))
            spare = min(spare, max(0, allowance.tokens))

    def advance(self, plan: Plan, sequence: Sequence, allowance: Allowance) -> bool:
        """Plan what the allowance covers; return whether that is all this step could do."""
        table, row = self._table, sequence.row
        plan.advanced.append(sequence)
        self._paths.follow(row)
        if table.fed[row] < table.wanted[row] and allowance.tokens > 0:
            self._feed(plan, sequence, allowance)
        end, wanted = int(table.fed[row]), int(table.wanted[row])
        if sequence.next_to_score < sequence.given:
            # A token that will get a slot is scored once it has one, so that its score is kept.
            self._score(plan, sequence, sequence.given if end == wanted else end, allowance)
        if end < wanted or sequence.next_to_score < sequence.given:
            return False
        if sequence.generation is None:
            plan.scored.append(sequence)
            return True
        return self._draw(plan, row, allowance)

    def _feed(self, plan: Plan, sequence: Sequence, allowance: Allowance) -> None:
        history, row = self._history, sequence.row
        fed, end = int(self._table.fed[row]), int(self._table.wanted[row])
        start = fed if history is None else history.resume(row)
        if not self._whole_prompts:
            end = min(end, start + allowance.tokens)
        if history is not None and (end := history.fit(sequence, start, end)) == start:
            return
        if end > fed:
            self._paths.extend(row, end - fed)
        if history is not None:
            history.record(sequence, start, end)
        allowance.tokens -= end - start
        plan.segments.append((row, start, end))
        first = 0 if self._whole_prompts else start
        plan.computed.append((sequence, max(0, min(end, sequence.given) - first)))

    def _score(self, plan: Plan, sequence: Sequence, end: int, allowance: Allowance) -> None:
        table, row, start = self._table, sequence.row, sequence.next_to_score
        if start >= (end := min(end, sequence.given)):
            return
        # Token m is scored from the slot at m - 1.
        slots, tokens = table.slots[row, start - 1 : end].copy(), sequence.tokens[start:end]
        if end > table.fed[row]:
            slots[-1] = self._cache.no_slot
        parents, own = slots[:-1], slots[1:]
        views, top_k = sequence.views, sequence.views.top_k
        if cacheable := is_cacheable(views):
            missing, slotless = self._cache.missing(parents, own, tokens, top_k)
            costly = missing[self._claimed_in[parents[missing]] != plan.number]
        else:
            missing = costly = np.arange(len(tokens))
            slotless = 0.0
        affordable, count = max(0, allowance.rows), len(tokens)
        if len(costly) > affordable:
            count = int(costly[affordable])
            missing = missing[missing < count]
        if not count:
            return
        allowance.rows -= min(len(costly), affordable)
        key, asked = None if cacheable else views, slice(0, 0)
        if len(missing):
            parents, own = parents[missing], own[missing]
            self._claimed_in[parents] = plan.number
            self._cache.expect_logprobs(own)
            if cacheable:
                self._cache.expect_best(parents, top_k)
                plan.width = max(plan.width, top_k)
            asked = plan.given.setdefault(key, Given(key)).add(parents, own, tokens[missing])
            if sequence.listed is not None:
                plan.given[key].listed.append(sequence.listed[start + missing])
        asks_last = len(missing) > 0 and missing[-1] == count - 1
        epoch, cached = int(table.epoch[row]), None if asks_last else slotless
        plan.readings.append(
            Reading(sequence, epoch, start, slots[: count + 1], key, asked, cached)
        )
        sequence.next_to_score += count

    def _draw(self, plan: Plan, row: int, allowance: Allowance) -> bool:
        table = self._table
        length = int(table.fed[row])
        parent, count = int(table.slots[row, length - 1]), max(1, int(table.top_k[row]))
        takes_best = length >= table.best_from[row] and not table.rich[row]
        if takes_best and self._cache.has_best(parent, count):
            plan.recalling.append(row)
            return True
        if allowance.rows < 0:  # n scored tokens and a draw fit an allowance of n
            return False
        allowance.rows -= 1
        if takes_best:
            self._cache.expect_best(parent, count)
        settings = table.settings[row]
        if settings["presence"] or settings["frequency"] or settings["repetition"] != 1:
            plan.segments.append((row, length, length))  # penalties read the device's table
        plan.drawing.append(row)
        self._paths.try_private(row)
        return True
