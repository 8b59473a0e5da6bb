"""Plans and runs a `ChoicesRequest`: the one way to its jobs and their scores."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.jobs import ChoicesJob, Ids, Question, Search, Views
from logprobe_workers.messages.reports import Report, Scores
from logprobe_workers.text.requests import EncodeChoicesRequest, JoinedQuestion, QuestionText
from serve_app.api.planning.images import check_images
from serve_app.api.planning.limits import check_ids, check_reply_size
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.prompts import check_question_ids, encode_prompts
from serve_app.api.planning.requests import ChoicesRequest, ReplySize, TextOptions
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.planning.views import plan_views
from serve_app.api.replies.alternatives import finite
from serve_app.api.replies.usage import TokenCounts
from serve_app.settings import Settings

# A very large request goes to the tokenizer in parts, so that it can be refused or cancelled early.
_CHOICES_PER_CALL = 4096
_SHARES_OF_THE_BACKLOG = 8  # a small round takes one
_USUAL_SEARCH_NODES = 512


@dataclass(frozen=True)
class ScoredQuestion:
    """It lacks the context, since a request's contexts fit in memory only a round at a time."""

    choices: tuple[Ids, ...]
    ends_with_eos: bool
    prompt_tail: str  # prompt text that is scored as part of every choice
    reports: list[Report]  # one per choice

    def scores(self, choice: int) -> Scores:
        scores = self.reports[choice].scored
        assert scores is not None
        return scores

    @property
    def logprobs(self) -> NDArray[np.float64]:
        totals = [
            report.bounds.lower if report.bounds else self.scores(at)["logprobs"].sum(dtype=float)
            for at, report in enumerate(self.reports)
        ]
        return finite(np.array(totals))


@dataclass(frozen=True)
class ChoiceScores:
    model: ServedModel
    views: Views
    questions: list[ScoredQuestion]
    counts: TokenCounts  # of all contexts, each once, and all choices
    contexts: list[Ids] = field(default_factory=list)  # if the request keeps them


def softmax(logprobs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns shares that stay right when the probabilities themselves underflow."""
    weights: NDArray[np.float64] = np.exp(logprobs - logprobs.max())
    return weights / float(weights.sum())


async def score_choices(request: ChoicesRequest, service: Service) -> ChoiceScores:
    """Checks the request, and then tokenises and scores its questions, with one job a round."""
    model, settings = await service.resolve(request.model), service.settings
    if request.start_id is not None:
        check_ids([request.start_id.value], model, request.start_id.param)
    work = 10 * sum(10 + len(question.choices) for question in request.questions)
    await off_loop_if_large(work, lambda: check_question_ids(request.questions, model))
    check_images((question.prompt for question in request.questions), model, settings)
    views = await plan_views(request.views, model, settings)
    search = None
    if request.tolerance is not None:
        usual = min(_USUAL_SEARCH_NODES, settings.max_search_nodes)
        search = Search(
            request.tolerance, usual if request.max_nodes is None else request.max_nodes
        )
    model, weights = await model.with_newest_weights()
    scores = ChoiceScores(model, views, [], TokenCounts(0))
    async with aclosing(_rounds(request, views, model, settings)) as rounds:
        async for joined in rounds:
            questions = tuple(answer.question for answer in joined)
            if request.keeps_contexts:
                scores.contexts.extend(question.context for question in questions)
                size = ReplySize(sum(map(len, scores.contexts)))
                check_reply_size(size, settings, request.param)
            job = ChoicesJob(questions, views, search, request.salt, model.adapter, weights)
            reports = iter(await model.collect(job))
            for question, answer in zip(questions, joined, strict=True):
                taken = list(islice(reports, len(question.choices)))
                scores.questions.append(
                    ScoredQuestion(
                        question.choices, question.ends_with_eos, answer.prompt_tail, taken
                    )
                )
                scores.counts.prompt += question.tokens
                scores.counts.computed += sum(report.computed for report in taken)
    return scores


async def _rounds(
    request: ChoicesRequest, views: Views, model: ServedModel, settings: Settings
) -> AsyncGenerator[list[JoinedQuestion], None]:
    """Yields the tokenised questions: all at once, unless their ids would take more memory than a
    body may. What questions share can make a small body into any number of ids."""
    most_ids, waiting = settings.max_body_bytes // 8, request.questions
    if request.in_small_rounds:
        most_ids = min(most_ids, settings.max_backlog_tokens // _SHARES_OF_THE_BACKLOG)
    values = views.values_per_token * sum(len(question.choices) for question in waiting)
    check_reply_size(ReplySize(values), settings, request.param)
    join, values = await _join_request(request, model, settings), 0
    while waiting:
        joined: list[JoinedQuestion] = []
        room = max(1, most_ids)
        while waiting and room > 0:
            part = replace(join, questions=_first_part(waiting), most_ids=room)
            answers = await model.workers.encode_choices(part)
            for asked, answer in zip(waiting, answers, strict=False):
                _check_choices(asked, answer.question, request.tolerance is not None, model)
                values += views.values_per_token * sum(map(len, answer.question.choices))
                room -= answer.question.tokens
            check_reply_size(ReplySize(values), settings, request.param)
            joined += answers
            waiting = waiting[len(answers) :]
        yield joined


async def _join_request(
    request: ChoicesRequest, model: ServedModel, settings: Settings
) -> EncodeChoicesRequest:
    """A prompt that all questions share is tokenised first, and refused before it is copied."""
    shared = [request.shared_prompt] if request.shared_prompt else []
    encoded = await encode_prompts(
        shared, TextOptions(False, request.text.as_text), model, settings
    )
    return EncodeChoicesRequest(
        request.questions,
        settings.max_text_chars,
        request.text.special_tokens,
        request.terminator,
        request.require_eos,
        shared_prompt_tokens=sum(len(prompt.ids) for prompt in encoded) * len(request.questions),
        as_text=request.text.as_text,
        window=model.window,
        start_id=request.start_id.value if request.start_id else None,
        max_image_pixels=settings.max_image_pixels,
    )


def _first_part(questions: tuple[QuestionText, ...]) -> tuple[QuestionText, ...]:
    choices = np.cumsum([len(question.choices) for question in questions])
    return questions[: max(1, int(np.searchsorted(choices, _CHOICES_PER_CALL, side="right")))]


def _check_choices(
    asked: QuestionText, question: Question, is_searched: bool, model: ServedModel
) -> None:
    choices, pieces = [tuple(ids.tolist()) for ids in question.choices], model.vocabulary.pieces
    if is_searched and not all(pieces[token] for ids in choices for token in ids):
        raise invalid(
            asked.choices_param, 'has an id without text, so `tokenizations` cannot be "all"'
        )
    if len(set(map(model.vocabulary.join, choices) if is_searched else choices)) < len(choices):
        problem = f"has duplicates: two choices come to the same tokens after `{asked.param}`"
        raise invalid(asked.choices_param, problem)
