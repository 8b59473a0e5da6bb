"""Adds one sequence's next work to a step, within an allowance.

Tokens enter the tree when they are planned, so a later sequence of the same step finds them there:
sharing inside a batch and caching across requests are one mechanism.
"""

from dataclasses import dataclass

import numpy as np

from workers.engine.scheduling.score_cache import ScoreCache, is_cacheable
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.step import Reading, Segment, Step
from workers.engine.scheduling.tree import Parent, PrefixTree
from workers.messages.jobs import Ids


@dataclass
class Allowance:
    tokens: int
    rows: int  # of the head


class Planner:
    def __init__(self, tree: PrefixTree, cache: ScoreCache, whole_prompts: bool) -> None:
        self._tree = tree
        self._cache = cache
        self._whole_prompts = whole_prompts
        self._claimed_in = np.zeros(tree.capacity, np.int64)  # the step that runs a slot's head row
        self._number = 0
        self.step = Step()

    def begin(self) -> Step:
        self._number += 1
        self.step = Step()
        return self.step

    def follow_tree(self, sequence: Sequence, sibling: Sequence | None = None) -> None:
        """Pin as much more of the sequence as the tree holds."""
        if sibling is not None and sibling.salt == sequence.salt and not sequence.fed:
            # Copying a sibling's path beats walking a long shared prompt token by token.
            most = min(sibling.fed, sequence.unfed)
            differences = np.flatnonzero(sibling.tokens[:most] != sequence.tokens[:most])
            self._take(sequence, sibling.slots[: differences[0] if len(differences) else most])
        if slots := self._tree.match(_parent(sequence), _unfed_tokens(sequence)):
            self._take(sequence, np.array(slots))

    def advance(self, sequence: Sequence, allowance: Allowance) -> bool:
        """Plan what the allowance covers; return whether that is all this step could do."""
        self.follow_tree(sequence)
        if sequence.unfed and allowance.tokens > 0:
            self._feed(sequence, allowance)
        if not sequence.is_scored:
            self._score(sequence, allowance)
        if sequence.unfed or not sequence.is_scored:
            return False
        return sequence.continuation is None or self._draw(sequence, allowance)

    def _take(self, sequence: Sequence, slots: Ids) -> None:
        self._tree.pin(slots)
        sequence.slots[sequence.fed : sequence.fed + len(slots)] = slots
        sequence.fed += len(slots)

    def _feed(self, sequence: Sequence, allowance: Allowance) -> None:
        tokens = _unfed_tokens(sequence)
        tokens = tokens if self._whole_prompts else tokens[: allowance.tokens]
        slots = self._tree.insert(_parent(sequence), tokens)
        self._cache.forget(slots)
        start, end = sequence.fed, sequence.fed + len(slots)
        sequence.slots[start:end] = slots
        sequence.fed = end
        allowance.tokens -= len(slots)
        self.step.inserted += slots
        self.step.computed.append((sequence, max(0, min(end, sequence.given) - start)))
        self.step.segments.append(Segment(sequence.tokens[:end], sequence.slots[:end], start))

    def _score(self, sequence: Sequence, allowance: Allowance) -> None:
        # A token that will get a slot is scored once it has one, so that its score is kept.
        start = sequence.next_to_score
        end = min(sequence.given, sequence.fed) if sequence.unfed else sequence.given
        if start >= end:
            return
        # Token m is scored from the slot at m - 1.
        parents, own = sequence.slots[start - 1 : end - 1], sequence.path[start:end]
        tokens, top_k = sequence.tokens[start:end], sequence.views.top_k
        if cacheable := is_cacheable(sequence.views):
            missing = self._cache.missing(parents, own, tokens, top_k)
            costly = np.flatnonzero(missing & (self._claimed_in[parents] != self._number))
        else:
            missing, costly = np.ones(len(tokens), np.bool_), np.arange(len(tokens))
        affordable = max(0, allowance.rows)
        count = int(costly[affordable]) if len(costly) > affordable else len(tokens)
        if not count:
            return
        allowance.rows -= min(len(costly), affordable)
        rows = np.flatnonzero(missing[:count])
        self._claimed_in[parents[rows]] = self._number
        cached = None
        if cacheable and len(rows) < count:
            cached = self._cache.read(parents[:count], own[:count], tokens[:count], top_k)
        self.step.readings.append(Reading(sequence, start, cached, start + rows))
        sequence.next_to_score += count

    def _draw(self, sequence: Sequence, allowance: Allowance) -> bool:
        assert sequence.continuation is not None
        views, parent = sequence.continuation.job.views, sequence.path[-1:]
        if takes_best_token(sequence) and is_cacheable(views):
            token = self._cache.best_token(int(parent[0]), views.top_k)
            if token is not None:
                scores = self._cache.read(parent, parent[:0], np.array([token]), views.top_k)
                self.step.cached_draws.append((sequence, scores))
                return True
        if allowance.rows < 0:  # n scored tokens and a draw fit an allowance of n
            return False
        allowance.rows -= 1
        self.step.draws.append(sequence)
        return True


def takes_best_token(sequence: Sequence) -> bool:
    """Whether the next token is simply the best of the raw distribution."""
    assert sequence.continuation is not None
    job = sequence.continuation.job
    sampling = job.sampling
    return (
        sampling.temperature == 0
        and sampling.presence_penalty == sampling.frequency_penalty == 0
        and sampling.repetition_penalty == 1
        and not sampling.logit_bias
        and sampling.allowed_ids is None
        and job.grammar is None
        and sequence.generated_count >= job.stops.min_tokens
    )


def _parent(sequence: Sequence) -> Parent:
    return int(sequence.slots[sequence.fed - 1]) if sequence.fed else (sequence.salt,)


def _unfed_tokens(sequence: Sequence) -> Ids:
    return sequence.tokens[sequence.fed : sequence.fed + sequence.unfed]
