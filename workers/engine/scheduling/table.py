"""The running sequences as a table of arrays, so that a decoding step is a few array operations.

A generation's stop rules are checked, one by one in Python, only at the length in `next_check_at`
and when it draws a stop token. Until then its scores are buffered in its row.
"""

import numpy as np

from logprobe_workers.engine.batch import LAST_DRAWN, NO_TOKEN, SETTINGS, spread
from logprobe_workers.engine.scheduling.generation import GenerationState
from logprobe_workers.engine.scheduling.score_cache import Floats, is_cacheable
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.messages.reports import Column, Scores

NEVER = 1 << 62
_BUFFERED_TOKENS = 64  # whose scores a row buffers before they must be drained
_STOP_IDS = 8  # with this many, or more, every token is checked


class SequenceTable:
    def __init__(
        self, rows: int, window: int, alternatives: int, rope_switch: int | None = None
    ) -> None:
        def numbers() -> Ids:
            return np.zeros(rows, np.int64)

        def flags() -> Column:
            return np.zeros(rows, np.bool_)

        self.rope_switch = rope_switch
        self.free_rows = list(range(rows))[::-1]
        self.sequences: dict[int, Sequence] = {}
        self.tokens = np.zeros((rows, window + 1), np.int64)  # an image's are its key
        self.slots = np.zeros((rows, window + 1), np.int64)
        self.length = numbers()  # tokens that the host knows
        self.needed = numbers()  # tokens that need a slot, one that is being drawn included
        self.allocated = numbers()  # tokens that have one: cached, computed, or in a planned step
        self.max_length = numbers()  # of prompt and generation together
        self.adapters = numbers()
        self.adapter_rows = 0  # how many rows have an adapter
        self.epoch = numbers()  # changes when what was planned for the row no longer counts
        self.rope_limit = numbers()  # the length after which its RoPE changes
        self.decoding = flags()  # its prefill is done, and it has tokens left to plan
        self.has_tail = flags()  # no other sequence, and nothing cached, shares its end
        self.can_overlap = flags()  # its next step can be planned before its token is known

        self.settings = np.zeros(rows, SETTINGS)
        self.top_k = numbers()
        self.extra_views = flags()  # it wants more columns than a row buffers
        self.greedy_from = numbers()  # the length from which it takes the best token
        self.unconstrained_from = (
            numbers()
        )  # the length from which its draws need no `LogitAdjustment`
        self.next_check_at = numbers()
        self.stop_ids = np.full((rows, _STOP_IDS), NO_TOKEN)

        self._sent = numbers()  # leading slots that the device's table has too
        self._drained = numbers()
        self._logprobs = np.zeros((rows, _BUFFERED_TOKENS), np.float32)
        self._top_ids = np.zeros((rows, _BUFFERED_TOKENS, alternatives), np.int32)
        self._top_logprobs = np.zeros(self._top_ids.shape, np.float32)

    @property
    def promised_slots(self) -> int:
        """Slots that running sequences need for the tokens that they already have."""
        return int((self.needed - self.allocated).sum())

    def enter(self, sequence: Sequence) -> int:
        sequence.row = row = self.free_rows.pop()
        self.sequences[row] = sequence
        self.length[row] = self._drained[row] = length = len(sequence.tokens)
        self.tokens[row, :length] = sequence.tokens
        self.needed[row] = length - (not sequence.feed_last)
        self.adapters[row] = sequence.namespace.adapter_number
        self.adapter_rows += sequence.namespace.adapter_number > 0
        switch = self.rope_switch or NEVER
        self.rope_limit[row] = switch if length <= switch else NEVER
        if sequence.generation is not None:
            self._enter_generation(row, sequence.prompt_length, sequence.generation)
        return row

    def leave(self, sequence: Sequence) -> None:
        row = sequence.row
        self.drain_scores(sequence)
        if self.length[row] > len(sequence.tokens):
            drawn = self.tokens[row, len(sequence.tokens) : self.length[row]]
            sequence.tokens = np.concatenate([sequence.tokens, drawn])
        sequence.row, sequence.next_to_score = -1, sequence.scored_to
        self.needed[row] = self.allocated[row] = 0
        self.decoding[row] = self.has_tail[row] = False
        self.adapter_rows -= sequence.namespace.adapter_number > 0
        self.epoch[row] += 1
        del self.sequences[row]
        self.free_rows.append(row)

    def is_long(self, rows: Ids | int) -> Column:
        """Whether the rows were admitted beyond the model's RoPE switch."""
        return np.asarray(self.rope_limit[rows] == NEVER)

    def append_cached(self, row: int, slots: Ids) -> None:
        """Append a prefix cache hit. Slots that the device's row already has are not resent."""
        start, sent = int(self.allocated[row]), int(self._sent[row])
        cells = self.slots[row, start : start + len(slots)]
        if start < sent and (differs := cells != slots).any():
            self._sent[row] = min(sent, start + int(differs.argmax()))
        cells[:] = slots
        self.allocated[row] += len(slots)

    def take_updates(self, rows: Ids, starts: Ids, ends: Ids) -> Ids:
        """Returns the cells before `starts` that the device lacks. It writes the rest itself."""
        sent = self._sent[rows]
        self._sent[rows] = ends
        if (sent >= starts).all():
            return np.empty((3, 0), np.int64)
        counts = np.maximum(starts - sent, 0)
        cells = rows.repeat(counts), spread(sent, counts)
        return np.stack([*cells, self.slots[cells]])

    def forget_sent(self) -> None:
        self._sent[:] = 0

    def add_placeholders(self, rows: Ids) -> Ids:
        """Put placeholders for the tokens that a planned step draws. Returns their positions."""
        positions = self.allocated[rows]
        self.tokens[rows, positions] = LAST_DRAWN
        self.decoding[rows] = goes_on = positions + 1 < self.max_length[rows]
        self.needed[rows] = positions + goes_on
        return positions

    def append_drawn(self, rows: Ids, ids: Column) -> Ids:
        """Append each row's drawn token. Returns the places among `rows` to check."""
        positions = self.length[rows]
        self.tokens[rows, positions] = ids
        self.length[rows] = lengths = positions + 1
        is_stop = (self.stop_ids[rows] == ids[:, None]).any(axis=1)
        return np.flatnonzero(is_stop | (lengths >= self.next_check_at[rows]))

    def buffer_scores(
        self, rows: Ids, logprobs: Floats, top_ids: Column, top_logprobs: Floats
    ) -> None:
        """Keep the scores of the tokens that are about to be appended."""
        places, width = self.length[rows] - self._drained[rows], top_ids.shape[1]
        self._logprobs[rows, places] = logprobs
        self._top_ids[rows, places, :width] = top_ids
        self._top_logprobs[rows, places, :width] = top_logprobs

    def drain_scores(self, sequence: Sequence) -> None:
        """Move the scores that its row buffers to the sequence."""
        row = sequence.row
        start, end = int(self._drained[row]), int(self.length[row])
        if start < end and not self.extra_views[row]:
            cells = row, slice(end - start), slice(self.top_k[row])
            columns: dict[str, Column] = {
                "ids": self.tokens[row, start:end].copy(),
                "logprobs": self._logprobs[cells[:2]].copy(),
                "top_ids": self._top_ids[cells].copy(),
                "top_logprobs": self._top_logprobs[cells].copy(),
            }
            sequence.generated.append(Scores(columns))
        self._drained[row] = end

    def plan_stop_check(self, sequence: Sequence) -> None:
        """Set the length at which a generation's stop rules are next checked."""
        row, generation = sequence.row, sequence.generation
        assert generation is not None
        if self.length[row] - self._drained[row] >= _BUFFERED_TOKENS:
            self.drain_scores(sequence)
        every_token = (
            generation.text is not None
            or generation.matcher is not None
            or len(generation.job.stops.token_ids) >= _STOP_IDS
            or self.extra_views[row]
        )
        full = self._drained[row] + _BUFFERED_TOKENS
        crossed = self.rope_limit[row] + 1
        self.next_check_at[row] = 0 if every_token else min(self.max_length[row], full, crossed)

    def _enter_generation(self, row: int, prompt: int, generation: GenerationState) -> None:
        sampling, stops, views = generation.job.sampling, generation.job.stops, generation.job.views
        self.max_length[row] = prompt + generation.max_tokens
        self.can_overlap[row] = generation.matcher is None
        self.top_k[row], self.extra_views[row] = views.top_k, not is_cacheable(views)
        may_stop = prompt + min(stops.min_tokens, generation.max_tokens)
        self.greedy_from[row] = (
            may_stop if generation.is_greedy and not views.needs_sampler else NEVER
        )
        self.unconstrained_from[row] = NEVER if generation.is_constrained else may_stop
        self.next_check_at[row] = 0
        self.stop_ids[row] = NO_TOKEN  # at least one stays, and so catches a draw that failed
        if len(stops.token_ids) < _STOP_IDS:
            self.stop_ids[row, : len(stops.token_ids)] = stops.token_array
        self.settings[row] = (
            *(sampling.temperature, sampling.top_p, sampling.min_p),
            *(sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty),
            *(min(sampling.top_k, NEVER), sampling.temperature_last),
            *(generation.seed, generation.sample, prompt, 0),
        )
