"""Commits a step: its outcome goes to the score cache, to the sequences, and into reports."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from logprobe_workers.engine.batch import NO_TOKEN, Batch, HeadGroup, Outcome
from logprobe_workers.engine.scheduling.admission import Admission
from logprobe_workers.engine.scheduling.kv_manager import KVManager
from logprobe_workers.engine.scheduling.masks import with_mask_ids
from logprobe_workers.engine.scheduling.plan import Plan, ScoredChunk
from logprobe_workers.engine.scheduling.score_cache import CACHED_ALTERNATIVES
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.engine.scheduling.tasks import Task
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Ids, Views
from logprobe_workers.messages.reports import Column, FinishReason, Report, Scores


@dataclass
class Progress:
    """What one task's client has not been told yet."""

    reports: list[Report] = field(default_factory=list)
    error: Exception | None = None
    done: bool = False


class Committer:
    def __init__(self, kv: KVManager, admission: Admission) -> None:
        self._kv, self._admission = kv, admission
        self._tree, self._cache, self._table = kv.tree, kv.cache, kv.table
        self._progress: dict[Task, Progress] = defaultdict(Progress)
        self.generated_tokens = 0

    def commit(self, plan: Plan, batch: Batch, outcome: Outcome) -> dict[Task, Progress]:
        """Returns reports for the sequences that ended, and for the first token of a stream."""
        self._progress = defaultdict(Progress)
        table, count = self._table, len(plan.scoring)
        scored = dict(zip(plan.scoring, outcome.groups[:count], strict=True))
        self._store(plan, batch, outcome.best, scored)
        for sequence, tokens in plan.computed:
            sequence.computed = min(sequence.prompt_length, sequence.computed + tokens)
        for chunk in plan.chunks:
            if (row := chunk.sequence.row) >= 0 and table.epoch[row] == chunk.epoch:
                self._commit_chunk(plan, chunk, scored)
        if outcome.routed_experts is not None:
            self._commit_routes(plan, outcome.routed_experts)
        for group, scores in zip(batch.groups[count:], outcome.groups[count:], strict=True):
            self._commit_draws(plan, group, scores, outcome.best)
        if plan.cached_draws:
            self._commit_cached_draws(plan)
        for sequence in plan.score_only:
            if sequence.row >= 0:  # it is never preempted, so it cannot have come back
                self._postprocess(sequence, None)
        for task, progress in self._progress.items():
            if progress.error is None and task.is_done:
                progress.done = True
                self._admission.remove(task)
        return self._progress

    def flush(self, progress: dict[Task, Progress]) -> None:
        """Add what the streams have generated since their last reports."""
        for sequence, task in self._admission.task_of.items():
            if task.streams:
                if sequence.row >= 0:
                    self._table.drain_scores(sequence)
                if (report := task.report(sequence)) is not None:
                    progress.setdefault(task, Progress()).reports.append(report)

    def fail(self, task: Task, error: Exception) -> Progress:
        """End a task with an error. A stream first gets the tokens that it has generated."""
        begun = [*task.running, *task.finishing, *task.waiting] if task.streams else []
        self._admission.remove(task)
        return Progress([*filter(None, map(task.report, begun))], error, done=True)

    def _store(
        self, plan: Plan, batch: Batch, best: Scores, scored: dict[Views | None, Scores]
    ) -> None:
        def still_ours(slots: Ids) -> Ids | slice:
            """The slots that the next step has not evicted and reused meanwhile."""
            if self._tree.step == plan.number:
                return slice(None)
            return np.flatnonzero(self._tree.computed_in[slots] <= plan.number)

        if len(batch.head_slots):
            ours = still_ours(batch.head_slots)
            top_ids, top_logprobs = best["top_ids"][ours], best["top_logprobs"][ours]
            self._cache.store_best(batch.head_slots[ours], top_ids, top_logprobs)
        for views, scores in scored.items():
            ours = still_ours(slots := plan.scoring[views].slots)
            self._cache.store_logprobs(slots[ours], scores.raw_logprobs[ours])

    def _commit_chunk(
        self, plan: Plan, chunk: ScoredChunk, scored: dict[Views | None, Scores]
    ) -> None:
        sequence, slots, views = chunk.sequence, chunk.slots, chunk.views
        sequence.scored_to = chunk.start + len(slots) - 1
        if views is not None:
            sequence.take_scored(scored[views].rows(plan.scoring[views].row_of[chunk.part]))
            return
        if (last := chunk.last_logprob) is None:
            last = scored[None]["logprobs"][plan.scoring[None].row_of[chunk.part.stop - 1]]
        tokens, top_k = sequence.tokens[chunk.start : sequence.scored_to], sequence.views.top_k
        sequence.scored.append(self._cache.read(slots[:-1], slots[1:], tokens, top_k, last))

    def _commit_routes(self, plan: Plan, routed_experts: Column) -> None:
        parts = np.split(routed_experts, np.cumsum([len(slots) for *_, slots in plan.routed]))
        for (sequence, epoch, _), part in zip(plan.routed, parts, strict=False):
            if sequence.row >= 0 and self._table.epoch[sequence.row] == epoch:
                sequence.routed_experts, sequence.lacks_routes = part.astype(np.uint16), False

    def _commit_draws(self, plan: Plan, group: HeadGroup, scores: Scores, best: Scores) -> None:
        table, rows, places = self._table, group.rows, group.places
        assert rows is not None
        if not (stays := table.epoch[rows] == plan.epochs[rows]).all():
            rows, places, scores = rows[stays], places[stays], scores.rows(stays)
        if group.views is None:
            top_ids, top_logprobs = best["top_ids"][places], best["top_logprobs"][places]
            table.buffer_scores(rows, scores["logprobs"], top_ids, top_logprobs)
        else:
            scores = with_mask_ids(scores) if group.views.sampling_mask else scores
            for place, row in enumerate(rows.tolist()):
                table.sequences[row].generated.append(scores.rows(np.array([place])))
        self._append(rows, scores["ids"])

    def _commit_cached_draws(self, plan: Plan) -> None:
        table, rows = self._table, np.array(plan.cached_draws)
        rows = rows[table.epoch[rows] == plan.epochs[rows]]
        parents = table.slots[rows, table.length[rows] - 1]
        top_ids, top_logprobs = self._cache.best(parents, CACHED_ALTERNATIVES)
        table.buffer_scores(rows, top_logprobs[:, 0], top_ids, top_logprobs)
        self._append(rows, top_ids[:, 0])

    def _append(self, rows: Ids, ids: Ids) -> None:
        self.generated_tokens += len(rows)
        for place in self._table.append_drawn(rows, ids).tolist():
            # A failure takes all of its task's rows along.
            if (sequence := self._table.sequences.get(int(rows[place]))) is not None:
                self._postprocess(sequence, int(ids[place]))

    def _postprocess(self, sequence: Sequence, token: int | None) -> None:
        """Finish the sequence if it has ended, and report it. An error fails only its task."""
        task = self._admission.task_of[sequence]
        try:
            sequence.finish_reason = (
                "length" if token is None else self._check_stop(sequence, token)
            )
            if sequence.finish_reason is not None:
                self._admission.finish(sequence)
            elif task.streams and not sequence.reported:
                if sequence.row >= 0:
                    self._table.drain_scores(sequence)
            else:
                return
            reports, report = self._progress[task].reports, task.report(sequence)
            reports += () if report is None else (report,)
            if task.waiting:
                self._admission.note_waiting(task)
        except Exception as error:
            if sequence.row >= 0 and token is not None:
                self._table.drain_scores(sequence)
                for last in sequence.generated[-1:]:  # it loses the failed draw
                    sequence.generated[-1:] = [last.rows(slice(-1))] * (len(last) > 1)
            failure = self.fail(task, error)
            failure.reports[:0] = self._progress[task].reports
            self._progress[task] = failure

    def _check_stop(self, sequence: Sequence, token: int) -> FinishReason | None:
        """Returns why the generation ends with this token, if it does."""
        table, row, generation = self._table, sequence.row, sequence.generation
        assert generation is not None
        if token == NO_TOKEN:
            raise generation.no_token_allowed()
        if generation.job.views.sampling_mask:
            self._count_mask(sequence, generation.job.mask_limit)
        if generation.stops_at(token):
            return "stop"
        if table.length[row] == table.max_length[row]:
            return "length"
        if self._admission.task_of[sequence].is_aborted:
            return "abort"
        if table.length[row] > table.rope_limit[row]:
            self._admission.requeue(sequence)  # it is recomputed with the other frequencies
        else:
            self._kv.attach_drawn(row)
            table.plan_stop_check(sequence)
        return None

    def _count_mask(self, sequence: Sequence, limit: int | None) -> None:
        task = self._admission.task_of[sequence]
        task.mask_ids += len(sequence.generated[-1]["sampling_masks"][0])
        if limit is not None and task.mask_ids > limit:
            raise RequestError(
                f"The sampling masks have more than {limit} ids, which is the limit. Set `top_k`, "
                "lower `top_p`, or ask for fewer tokens.",
                "return_sampling_mask",
            )
