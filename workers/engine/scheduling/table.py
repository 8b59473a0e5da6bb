"""The running sequences as a table of arrays, so that a decoding step is a few array operations.

Python looks at a generation only at the lengths in `wake_at`, and when it draws a stop token.
"""

import numpy as np

from logprobe_workers.engine.batch import LAST_DRAWN, NO_TOKEN, SETTINGS, spread
from logprobe_workers.engine.scheduling.generation import GenerationState
from logprobe_workers.engine.scheduling.score_cache import Floats, is_cacheable
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.messages.reports import Column, Scores

NEVER = 1 << 62
_HELD_TOKENS = 64  # whose scores a row holds before they must be collected
_STOP_IDS = 8  # with this many, or more, Python looks at every token


class SequenceTable:
    def __init__(
        self, rows: int, window: int, alternatives: int, rope_switch: int | None = None
    ) -> None:
        def numbers() -> Ids:
            return np.zeros(rows, np.int64)

        def flags() -> Column:
            return np.zeros(rows, np.bool_)

        self.rope_switch = rope_switch
        self.free = list(range(rows))[::-1]
        self.sequences: dict[int, Sequence] = {}
        self.tokens = np.zeros((rows, window + 1), np.int64)
        self.slots = np.zeros((rows, window + 1), np.int64)
        self.length = numbers()  # tokens that the host knows
        self.wanted = numbers()  # tokens that need a slot, one that is being drawn included
        self.fed = numbers()  # tokens that have one
        self.last = numbers()  # the length at which it ends
        self.adapters = numbers()
        self.adapted = 0  # rows that have one
        self.epoch = numbers()  # changes when what was planned for the row no longer counts
        self.last_on_its_side = numbers()  # the length after which its RoPE changes
        self.decoding = flags()  # its prompt is done, and it has tokens left to plan
        self.private = flags()  # no other sequence, and nothing cached, shares its next token
        self.runs_ahead = flags()  # its next step can be planned before its token is known

        self.settings = np.zeros(rows, SETTINGS)
        self.top_k = numbers()
        self.rich = flags()  # it wants more columns than a row holds
        self.best_from = numbers()  # the length from which it takes the best token
        self.unedited_from = numbers()
        self.wake_at = numbers()
        self.stop_ids = np.full((rows, _STOP_IDS), NO_TOKEN)

        self._sent = numbers()  # leading slots that the device's table has too
        self._collected = numbers()
        self._logprobs = np.zeros((rows, _HELD_TOKENS), np.float32)
        self._top_ids = np.zeros((rows, _HELD_TOKENS, alternatives), np.int32)
        self._top_logprobs = np.zeros(self._top_ids.shape, np.float32)

    @property
    def unfed(self) -> int:
        """Slots that are promised to running sequences."""
        return int((self.wanted - self.fed).sum())

    def enter(self, sequence: Sequence) -> int:
        sequence.row = row = self.free.pop()
        self.sequences[row] = sequence
        self.length[row] = self._collected[row] = length = len(sequence.tokens)
        self.tokens[row, :length] = sequence.tokens
        self.wanted[row] = length - (not sequence.feed_last)
        self.adapters[row] = sequence.namespace.adapter_number
        self.adapted += sequence.namespace.adapter_number > 0
        switch = self.rope_switch or NEVER
        self.last_on_its_side[row] = switch if length <= switch else NEVER
        if sequence.generation is not None:
            self._enter_generation(row, sequence.given, sequence.generation)
        return row

    def leave(self, sequence: Sequence) -> None:
        row = sequence.row
        self.collect(sequence)
        if self.length[row] > len(sequence.tokens):
            sequence.tokens = self.tokens[row, : self.length[row]].copy()
        sequence.row, sequence.next_to_score = -1, sequence.scored_to
        self.wanted[row] = self.fed[row] = 0
        self.decoding[row] = self.private[row] = False
        self.adapted -= sequence.namespace.adapter_number > 0
        self.epoch[row] += 1
        del self.sequences[row]
        self.free.append(row)

    def is_long(self, rows: Ids | int) -> Column:
        """Whether they entered beyond the model's RoPE switch."""
        return np.asarray(self.last_on_its_side[rows] == NEVER)

    def append_cached(self, row: int, slots: Ids) -> None:
        """The row's last sequence often had the same prefix, which then need not be sent again."""
        start, sent = int(self.fed[row]), int(self._sent[row])
        cells = self.slots[row, start : start + len(slots)]
        if start < sent and (differs := cells != slots).any():
            self._sent[row] = min(sent, start + int(differs.argmax()))
        cells[:] = slots
        self.fed[row] += len(slots)

    def send(self, rows: Ids, starts: Ids, ends: Ids) -> Ids:
        """The cells before `starts` that the device lacks. It writes those up to `ends` itself."""
        sent = self._sent[rows]
        self._sent[rows] = ends
        if (sent >= starts).all():
            return np.empty((3, 0), np.int64)
        counts = np.maximum(starts - sent, 0)
        cells = rows.repeat(counts), spread(sent, counts)
        return np.stack([*cells, self.slots[cells]])

    def forget_sent(self) -> None:
        self._sent[:] = 0

    def await_draws(self, rows: Ids) -> Ids:
        """Returns the positions that the draws will fill."""
        positions = self.fed[rows]
        self.tokens[rows, positions] = LAST_DRAWN
        self.decoding[rows] = goes_on = positions + 1 < self.last[rows]
        self.wanted[rows] = positions + goes_on
        return positions

    def append_drawn(self, rows: Ids, ids: Column) -> Ids:
        """Returns the places among `rows` that Python must look at."""
        positions = self.length[rows]
        self.tokens[rows, positions] = ids
        self.length[rows] = lengths = positions + 1
        is_stop = (self.stop_ids[rows] == ids[:, None]).any(axis=1)
        return np.flatnonzero(is_stop | (lengths >= self.wake_at[rows]))

    def hold(self, rows: Ids, logprobs: Floats, top_ids: Column, top_logprobs: Floats) -> None:
        """Keep the scores of the tokens that are about to be appended."""
        places, width = self.length[rows] - self._collected[rows], top_ids.shape[1]
        self._logprobs[rows, places] = logprobs
        self._top_ids[rows, places, :width] = top_ids
        self._top_logprobs[rows, places, :width] = top_logprobs

    def collect(self, sequence: Sequence) -> None:
        """Move the scores that its row holds to the sequence."""
        row = sequence.row
        start, end = int(self._collected[row]), int(self.length[row])
        if start < end and not self.rich[row]:
            held = row, slice(end - start), slice(self.top_k[row])
            columns: dict[str, Column] = {
                "ids": self.tokens[row, start:end].copy(),
                "logprobs": self._logprobs[held[:2]].copy(),
                "top_ids": self._top_ids[held].copy(),
                "top_logprobs": self._top_logprobs[held].copy(),
            }
            sequence.generated.append(Scores(columns))
        self._collected[row] = end

    def sleep(self, sequence: Sequence) -> None:
        """Leave a generation alone for as long as nothing but arrays is needed."""
        row, own = sequence.row, sequence.generation
        assert own is not None
        if self.length[row] - self._collected[row] >= _HELD_TOKENS:
            self.collect(sequence)
        is_watched = (
            own.text is not None
            or own.matcher is not None
            or len(own.job.stops.token_ids) >= _STOP_IDS
            or self.rich[row]
        )
        full = self._collected[row] + _HELD_TOKENS
        crossed = self.last_on_its_side[row] + 1
        self.wake_at[row] = 0 if is_watched else min(self.last[row], full, crossed)

    def _enter_generation(self, row: int, given: int, own: GenerationState) -> None:
        sampling, stops, views = own.job.sampling, own.job.stops, own.job.views
        self.last[row] = given + own.max_tokens
        self.runs_ahead[row] = own.matcher is None
        self.top_k[row], self.rich[row] = views.top_k, not is_cacheable(views)
        may_stop = given + min(stops.min_tokens, own.max_tokens)
        self.best_from[row] = may_stop if own.is_greedy and not views.post_sampling else NEVER
        self.unedited_from[row] = NEVER if own.is_constrained else may_stop
        self.wake_at[row] = 0
        self.stop_ids[row] = NO_TOKEN  # at least one stays, and so catches a draw that failed
        if len(stops.token_ids) < _STOP_IDS:
            self.stop_ids[row, : len(stops.token_ids)] = stops.token_array
        self.settings[row] = (
            *(sampling.temperature, sampling.top_p, sampling.min_p),
            *(sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty),
            *(min(sampling.top_k, NEVER), sampling.temperature_last),
            *(own.seed, own.sample, given, 0),
        )
