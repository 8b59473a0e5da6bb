"""Runs a generation job, and turns the engine's reports into each sample's text and scores."""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
from typing_extensions import TypedDict

from logprobe_workers.messages.images import Images
from logprobe_workers.messages.jobs import GenerationJob, IdLists
from logprobe_workers.messages.replies import Splitting
from logprobe_workers.messages.reports import Column, FinishReason, Report, Scores, merge_reports
from logprobe_workers.messages.weights import WeightVersion, weights_changed
from logprobe_workers.text.replies.splitting import SplitStream, SplitToken
from logprobe_workers.text.replies.stopping import PlacedToken, TextStream
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.service import ServedModel
from serve_app.api.replies.usage import TokenCounts


class VersionSpan(TypedDict):
    """The generated tokens from `start` up to `end`, and the version of the weights for them."""

    version: str
    start: int
    end: int


@dataclass(frozen=True)
class Output:
    """The next part of one sample; in a plain reply, all of it."""

    index: int
    prompt: Prompt
    is_first: bool
    prompt_scores: Scores | None  # in the first output, from the first scored token on
    extra_logprobs: Column  # with those: of the prompt's lists of extra ids, end to end
    scores: Scores  # of the generated tokens...
    placed: list[PlacedToken]  # ...and their places in the generated text
    finish_reason: FinishReason | None
    stopped_by: str | int | None  # a stop string, or a stop or end-of-text id
    computed: int  # prompt tokens that were not cached, in the last output
    prompt_routes: Column | None = None  # routed experts, for all but the prompt's last token
    start: int = 0  # the generated tokens in the sample's earlier outputs
    has_versions: bool = False

    def routed_experts(self, start: int, dtype: str) -> Column:
        """[tokens - 1 - start, layers, k], for the prompt and the sample in a plain reply."""
        assert self.prompt_routes is not None
        generated = [self.scores["routed_experts"]] if len(self.scores) else []
        whole = np.concatenate([self.prompt_routes, *generated], dtype=dtype, casting="unsafe")
        return whole[start:]

    @property
    def sampling_masks(self) -> Column:
        return self.scores["sampling_masks"] if len(self.scores) else np.empty(0, object)

    @property
    def weight_versions(self) -> list[VersionSpan] | None:
        """The runs of its generated tokens that one version drew, if the model takes updates."""
        if not self.has_versions:
            return None
        spans, start = [], self.start
        for version, run in groupby(self.scores["weight_versions"] if len(self.scores) else ()):
            end = start + len(list(run))
            spans.append(VersionSpan(version=version.name, start=start, end=end))
            start = end
        return spans

    @property
    def text(self) -> str:
        return "".join([token.text for token in self.placed])


@dataclass
class _Sample:
    text: TextStream | SplitStream
    held: list[Scores] = field(default_factory=list)
    released: int = 0

    def release(self, count: int) -> Scores:
        """Returns the first held scores. Those of a tool call are joined only when it ends."""
        if not count:
            return self.held[-1].rows(slice(0))
        self.released += count
        scores = Scores.join(self.held)
        if count == len(scores):
            self.held = []
            return scores
        self.held = [scores.rows(slice(count, None))]
        return scores.rows(slice(count))


@dataclass
class Generation:
    """A planned job and the state of its run. Run it once, with `stream` or `collect`."""

    job: GenerationJob
    model: ServedModel  # at the newest version of the weights that the job has met
    prompts: Sequence[Prompt]  # the job's
    scored: Sequence[range]  # the positions to score, for each prompt of the request
    counts: TokenCounts
    splitting: Splitting | None = None  # with one, every placed token is a `SplitToken`
    extra_ids_are_alternatives: bool = False
    images: Sequence[Images] = ()  # for each prompt of the request; their scores mean nothing
    _samples: dict[int, _Sample] = field(default_factory=dict, init=False)
    _computed: Counter[int] = field(default_factory=Counter, init=False)  # by prompt
    _with_lists: dict[tuple[int, WeightVersion | None], tuple[Scores, Column]] = field(
        default_factory=dict, init=False
    )

    async def stream(self) -> AsyncGenerator[list[Output], None]:
        async with aclosing(self.model.workers.run(self.job)) as batches:
            async for reports in batches:
                yield [self._output(report) for report in reports]

    async def collect(self) -> list[Output]:
        """Returns one whole output for each sample, in the order of their indices."""
        reports = merge_reports(await self.model.collect(self.job)) if self.prompts else []
        work = sum(100 + 10 * len(r.generated or ()) + len(r.extra or ()) for r in reports)
        return await off_loop_if_large(work, lambda: list(map(self._output, reports)))

    async def rescore(self, temperature: float) -> list[Output]:
        """Scores the prompts again at another temperature, for which only the head runs."""
        assert self.job.prompt_views is not None
        if self.job.weights is not None and self.job.weights.version != self.model.version:
            raise weights_changed()  # a replica that is behind would give the older one's scores
        views = replace(self.job.prompt_views, temperature=temperature)
        nothing = (0,) * len(self.prompts)
        job = replace(self.job, prompt_views=views, max_tokens=nothing, samples=1, grammar=None)
        return await replace(self, job=job, counts=TokenCounts(0)).collect()

    def _text_stream(self, place: int) -> TextStream | SplitStream:
        vocabulary, job = self.model.vocabulary, self.job
        if self.splitting is None:
            return TextStream(vocabulary, job.stops)
        return SplitStream(vocabulary, job.stops, self.splitting, job.max_tokens[place])

    def _output(self, report: Report) -> Output:
        place, is_first = report.index // self.job.samples, report.index not in self._samples
        if is_first:
            self._samples[report.index] = _Sample(self._text_stream(place))
        sample, generated = self._samples[report.index], report.generated or Scores.empty()
        finished = report.finish_reason is not None
        placed: list[PlacedToken] = []
        for count, token in enumerate(generated["ids"].tolist(), 1):
            placed += sample.text.push(token, last=finished and count == len(generated))
        sample.held.append(generated)
        if "weight_versions" in generated:
            self.model = self.model.at(max(self.model.version, generated["weight_versions"][-1]))
        if self.counts.reasoning is not None:
            regions = [token.region for token in placed if isinstance(token, SplitToken)]
            self.counts.reasoning += regions.count("reasoning")
        self.counts.completion += len(generated)
        # A prompt counts once, however many of its samples have computed it.
        computed = min(report.computed, len(self.prompts[place].ids) - self._computed[place])
        self._computed[place] += computed
        self.counts.computed += computed
        if finished:
            del self._samples[report.index]
        scored, extra_logprobs = report.scored, _NO_LOGPROBS
        if scored and (lists := self.job.extra_ids_of(place)) is not None:
            scored, extra_logprobs = self._shared_scores(report, scored, lists)
        return Output(
            report.index,
            self.prompts[place],
            is_first,
            scored,
            extra_logprobs,
            sample.release(len(placed)),
            placed,
            report.finish_reason,
            sample.text.stopped_by,
            report.computed,
            report.routed_experts,
            start=sample.released - len(placed),
            has_versions=self.job.weights is not None,
        )

    def _shared_scores(
        self, report: Report, scored: Scores, lists: IdLists
    ) -> tuple[Scores, Column]:
        """Returns a prompt's scores and its lists' logprobs. Samples that began on one version take
        all of the first one's values, since two runs differ by float noise."""
        place, sample = divmod(report.index, self.job.samples)
        drawn = report.generated or Scores.empty()
        key = place, drawn["weight_versions"][0] if "weight_versions" in drawn else None
        if key not in self._with_lists:
            if sample and not self.job.stream:  # it has no lists of its own
                raise weights_changed()
            extra = report.extra or _NO_EXTRA
            if self.extra_ids_are_alternatives:
                scored = _with_alternatives(scored, lists, extra)
            self._with_lists[key] = scored, extra["logprobs"]
        return self._with_lists[key]


_NO_LOGPROBS = np.empty(0, np.float32)
_NO_EXTRA = Scores({"logprobs": _NO_LOGPROBS, "ranks": np.empty(0, np.int64)})


def _with_alternatives(scores: Scores, lists: IdLists, extra: Scores) -> Scores:
    """Adds the extra ids of a whole prompt as `alternative_` columns, padded with the token."""
    ids = lists.table(np.arange(1, len(scores) + 1))  # [tokens, the longest list]
    is_id = ids >= 0
    columns = {"alternative_counts": is_id.sum(axis=1)}
    for name, values in (extra.columns | {"ids": ids[is_id]}).items():
        if name in scores:
            table = columns[f"alternative_{name}"] = scores[name][:, None].repeat(ids.shape[1], 1)
            table[is_id] = values
    return Scores(scores.columns | columns)
