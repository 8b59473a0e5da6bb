"""Takes a step's outcome to the cache, to the sequences that still want it, and into reports."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from logprobe_workers.engine.batch import NO_TOKEN, Batch, Outcome, Picks
from logprobe_workers.engine.scheduling.paths import Paths
from logprobe_workers.engine.scheduling.plan import Plan, Reading
from logprobe_workers.engine.scheduling.score_cache import CACHED_ALTERNATIVES, ScoreCache
from logprobe_workers.engine.scheduling.seating import Seating
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.table import SequenceTable
from logprobe_workers.engine.scheduling.tasks import Task
from logprobe_workers.engine.scheduling.tree import PrefixTree
from logprobe_workers.messages.jobs import Ids, Views
from logprobe_workers.messages.reports import Report, Scores


@dataclass
class Progress:
    """What there is to tell of one task."""

    reports: list[Report] = field(default_factory=list)
    error: Exception | None = None
    done: bool = False


class Delivery:
    def __init__(
        self,
        tree: PrefixTree,
        cache: ScoreCache,
        table: SequenceTable,
        paths: Paths,
        seating: Seating,
    ) -> None:
        self._tree = tree
        self._cache = cache
        self._table = table
        self._paths = paths
        self._seating = seating
        self._progress: dict[Task, Progress] = defaultdict(Progress)
        self.generated_tokens = 0

    def deliver(self, plan: Plan, batch: Batch, outcome: Outcome) -> dict[Task, Progress]:
        """Reports the sequences that ended, and the first token of a stream."""
        self._progress = defaultdict(Progress)
        table, count = self._table, len(plan.given)
        given = dict(zip(plan.given, outcome.picks[:count], strict=True))
        self._store(plan, batch, outcome.best, given)
        for sequence, tokens in plan.computed:
            sequence.computed = min(sequence.given, sequence.computed + tokens)
        for reading in plan.readings:
            if (row := reading.sequence.row) >= 0 and table.epoch[row] == reading.epoch:
                self._read(plan, reading, given)
        for picks, scores in zip(batch.picks[count:], outcome.picks[count:], strict=True):
            self._take_picks(plan, picks, scores, outcome.best)
        if plan.recalling:
            self._recall(plan)
        for sequence in plan.scored:
            if sequence.row >= 0:  # nothing pauses it, so it cannot have come back
                self._conclude(sequence, None)
        for task, progress in self._progress.items():
            if progress.error is None and task.is_done:
                progress.done = True
                self._seating.remove(task)
        return self._progress

    def flush(self, progress: dict[Task, Progress]) -> None:
        """Add what the streams have generated since their last reports."""
        for sequence, task in self._seating.owners.items():
            if task.streams:
                if sequence.row >= 0:
                    self._table.collect(sequence)
                if (report := task.report(sequence)) is not None:
                    progress.setdefault(task, Progress()).reports.append(report)

    def fail(self, task: Task, error: Exception) -> Progress:
        """A stream first gets the tokens that it has generated."""
        begun = [*task.active, *task.closing, *task.waiting] if task.streams else []
        self._seating.remove(task)
        return Progress([*filter(None, map(task.report, begun))], error, done=True)

    def _store(
        self, plan: Plan, batch: Batch, best: Scores, given: dict[Views | None, Scores]
    ) -> None:
        def still_ours(slots: Ids) -> Ids | slice:
            """The step after may have given a slot to another token."""
            is_last = self._tree.step == plan.number
            return slice(None) if is_last else np.flatnonzero(self._tree.born[slots] <= plan.number)

        if len(batch.head_slots):
            ours = still_ours(batch.head_slots)
            top_ids, top_logprobs = best["top_ids"][ours], best["top_logprobs"][ours]
            self._cache.store_best(batch.head_slots[ours], top_ids, top_logprobs)
        for views, scores in given.items():
            ours = still_ours(slots := plan.given[views].slots)
            self._cache.store_logprobs(slots[ours], scores.raw_logprobs[ours])

    def _read(self, plan: Plan, reading: Reading, given: dict[Views | None, Scores]) -> None:
        sequence, slots, views = reading.sequence, reading.slots, reading.views
        sequence.scored_to = reading.start + len(slots) - 1
        if views is not None:
            sequence.take_scored(given[views].rows(plan.given[views].picked_at[reading.asked]))
            return
        slotless = reading.slotless
        if slotless is None:
            slotless = given[None]["logprobs"][plan.given[None].picked_at[reading.asked.stop - 1]]
        tokens, top_k = sequence.tokens[reading.start : sequence.scored_to], sequence.views.top_k
        sequence.scored.append(self._cache.read(slots[:-1], slots[1:], tokens, top_k, slotless))

    def _take_picks(self, plan: Plan, picks: Picks, scores: Scores, best: Scores) -> None:
        table, rows, places = self._table, picks.rows, picks.places
        assert rows is not None
        if not (stays := table.epoch[rows] == plan.epochs[rows]).all():
            rows, places, scores = rows[stays], places[stays], scores.rows(stays)
        if picks.views is None:
            top_ids, top_logprobs = best["top_ids"][places], best["top_logprobs"][places]
            table.hold(rows, scores["logprobs"], top_ids, top_logprobs)
        else:
            for place, row in enumerate(rows.tolist()):
                table.sequences[row].generated.append(scores.rows(np.array([place])))
        self._append(rows, scores["ids"])

    def _recall(self, plan: Plan) -> None:
        table, rows = self._table, np.array(plan.recalling)
        rows = rows[table.epoch[rows] == plan.epochs[rows]]
        parents = table.slots[rows, table.length[rows] - 1]
        top_ids, top_logprobs = self._cache.best(parents, CACHED_ALTERNATIVES)
        table.hold(rows, top_logprobs[:, 0], top_ids, top_logprobs)
        self._append(rows, top_ids[:, 0])

    def _append(self, rows: Ids, ids: Ids) -> None:
        self.generated_tokens += len(rows)
        for place in self._table.append_drawn(rows, ids).tolist():
            # A failure takes all of its task's rows along.
            if (sequence := self._table.sequences.get(int(rows[place]))) is not None:
                self._conclude(sequence, int(ids[place]))

    def _conclude(self, sequence: Sequence, token: int | None) -> None:
        task = self._seating.owners[sequence]
        try:
            sequence.finish_reason = "length" if token is None else self._look_at(sequence, token)
            if sequence.finish_reason is not None:
                self._seating.retire(sequence)
            elif task.streams and not sequence.reported:
                if sequence.row >= 0:
                    self._table.collect(sequence)
            else:
                return
            reports, report = self._progress[task].reports, task.report(sequence)
            reports += () if report is None else (report,)
            if task.waiting:
                self._seating.expect_more(task)
        except Exception as error:
            if sequence.row >= 0 and token is not None:
                self._table.collect(sequence)
                kept = Scores.join(sequence.generated).rows(slice(-1))  # without the failed draw
                sequence.generated = [kept] if len(kept) else []
            failure = self.fail(task, error)
            failure.reports[:0] = self._progress[task].reports
            self._progress[task] = failure

    def _look_at(self, sequence: Sequence, token: int) -> str | None:
        """Returns why the generation ends with this token, if it does."""
        table, row, own = self._table, sequence.row, sequence.generation
        assert own is not None
        if token == NO_TOKEN:
            raise own.no_token_allowed()
        if own.stops_at(token):
            return "stop"
        if table.length[row] == table.last[row]:
            return "length"
        if table.length[row] > table.last_on_its_side[row]:
            self._seating.restart(sequence)
        else:
            self._paths.link(row)
            table.sleep(sequence)
        return None
