"""The one path from a generation job to text and token reports, for every route and dialect."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from logprobe_workers.messages.errors import RequestError, too_long
from logprobe_workers.messages.jobs import GenerationJob
from logprobe_workers.messages.replies import Splitting
from logprobe_workers.messages.reports import Column, Report, Scores, merge_reports
from logprobe_workers.text.replies.splitting import SplitStream, SplitToken
from logprobe_workers.text.replies.stopping import PlacedToken, TextStream, with_hidden_stops
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.service import ServedModel, Service


@dataclass(frozen=True)
class Piece:
    """The next part of one sample; in a plain reply, all of it."""

    index: int
    prompt: Prompt
    is_first: bool
    prompt_scores: Scores | None  # in the first piece, from the prompt's second token on
    scores: Scores  # of the generated tokens...
    placed: list[PlacedToken]  # ...and their places in the generated text
    finish_reason: str | None
    stopped_by: str | int | None  # a stop string, or a stop or end-of-text id
    listed: Column | None = None  # with `prompt_scores`: the logprobs of the job's `lists`

    @property
    def text(self) -> str:
        return "".join([token.text for token in self.placed])


@dataclass
class _Sample:
    text: TextStream | SplitStream
    held: list[Scores] = field(default_factory=list)

    def release(self, count: int) -> Scores:
        """A call is held until it closes, so its scores are joined only then."""
        if not count:
            return self.held[-1].rows(slice(0))
        scores = Scores.join(self.held)
        if count == len(scores):
            self.held = []
            return scores
        self.held = [scores.rows(slice(count, None))]
        return scores.rows(slice(count))


class Generation:
    def __init__(self, job: GenerationJob, prompts: list[Prompt], model: ServedModel) -> None:
        self.job = job
        self.prompts = prompts
        self.model = model
        self.prompt_tokens = sum(map(len, job.prompts))
        self.completion_tokens = self.reasoning_tokens = 0
        self.splitting: Splitting | None = None  # with one, every placed token is a `SplitToken`
        self._computed = [0] * len(prompts)
        self._samples: dict[int, _Sample] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(map(self.cached_tokens_of, range(len(self.prompts))))

    def cached_tokens_of(self, place: int) -> int:
        return max(0, len(self.job.prompts[place]) - self._computed[place])

    async def stream(self) -> AsyncGenerator[list[Piece], None]:
        async with aclosing(self.model.run(self.job)) as batches:
            async for reports in batches:
                yield [self._piece(report) for report in reports]

    async def collect(self) -> list[Piece]:
        """One whole piece per sample, in index order."""
        async with aclosing(self.model.run(self.job)) as batches:
            reports = merge_reports([report async for batch in batches for report in batch])
        reports.sort(key=lambda report: report.index)
        tokens = sum(len(report.generated or ()) for report in reports)
        return await off_loop_if_large(10 * tokens, lambda: list(map(self._piece, reports)))

    def _text_stream(self, place: int) -> TextStream | SplitStream:
        vocabulary, job = self.model.vocabulary, self.job
        if self.splitting is None:
            return TextStream(vocabulary, job.stops)
        return SplitStream(vocabulary, job.stops, self.splitting, job.max_tokens[place])

    def _piece(self, report: Report) -> Piece:
        place, is_first = report.index // self.job.samples, report.index not in self._samples
        if is_first:
            self._samples[report.index] = _Sample(self._text_stream(place))
        sample, generated = self._samples[report.index], report.generated or Scores.empty()
        finished = report.finish_reason is not None
        placed: list[PlacedToken] = []
        for count, token in enumerate(generated["ids"].tolist(), 1):
            placed += sample.text.push(token, last=finished and count == len(generated))
        sample.held.append(generated)
        if self.splitting is not None:
            regions = [token.region for token in placed if isinstance(token, SplitToken)]
            self.reasoning_tokens += regions.count("reasoning")
        self.completion_tokens += len(generated)
        self._computed[place] += report.computed
        if finished:
            del self._samples[report.index]
        return Piece(
            report.index,
            self.prompts[place],
            is_first,
            report.scored,
            sample.release(len(placed)),
            placed,
            report.finish_reason,
            sample.text.stopped_by,
            report.listed,
        )


def plan_generation(
    template: GenerationJob,
    prompts: list[Prompt],
    max_tokens: int | None,
    model: ServedModel,
    service: Service,
    param: str,
    repeats_prompt: bool = False,
    scored: int | None = None,
) -> Generation:
    """Fit a job to the window and the reply limit. Without `max_tokens` it runs as far as both
    allow. A reply that `repeats_prompt` grows with it, scored or not. `scored` counts the
    prompts' values, where a route does not report all of them."""
    lengths = [len(prompt.ids) for prompt in prompts]
    if max_tokens != 0 and max(lengths) >= model.window:
        raise too_long(max(lengths), model.window, param, ", which leaves no room to generate")
    limit = service.settings.max_reported_values
    views = template.prompt_views
    per_prompt_token = int(repeats_prompt) if views is None else views.values_per_token
    if scored is None:
        scored = sum(lengths) * template.samples * per_prompt_token
    per_token = template.samples * template.views.values_per_token
    if max_tokens is None:
        max_tokens = max(1, (limit - scored) // (per_token * len(prompts)))
    budgets = tuple(min(max_tokens, model.window - length) for length in lengths)
    check_reply_size(scored + per_token * sum(budgets), service, param)
    ids, stops = tuple(p.ids for p in prompts), with_hidden_stops(template.stops, model.vocabulary)
    job = replace(template, prompts=ids, max_tokens=budgets, stops=stops)
    return Generation(job, prompts, model)


def check_reply_size(values: int, service: Service, param: str) -> None:
    if values > (limit := service.settings.max_reported_values):
        raise RequestError(
            f"The reply could hold {values} values; the limit is {limit}. Send less in `{param}`, "
            "or ask for fewer tokens or alternatives.",
            param,
        )
