"""Scores questions' choices, for `/v1/choices` and `/v1/decisions`."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import ChoicesJob, Ids, Question
from logprobe_workers.messages.reports import Report, Scores
from logprobe_workers.text.requests import JoinedQuestion, JoinRequest, QuestionText
from serve_app.api.planning.generation import check_reply_size
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.alternatives import MINUS_INFINITY

# A very large request goes to the tokenizer in parts, so that it can be refused or cancelled early.
_CHOICES_PER_CALL = 4096


@dataclass(frozen=True)
class ScoredQuestion:
    tokens: int  # of its context and its choices
    choices: tuple[Ids, ...]
    ends_with_eos: bool
    prompt_tail: str
    reports: list[Report]  # one per choice

    def scores(self, choice: int) -> Scores:
        scores = self.reports[choice].scored
        assert scores is not None
        return scores

    @property
    def logprobs(self) -> NDArray[np.float64]:
        totals = np.array(
            [
                report.bounds.lower
                if report.bounds
                else self.scores(at)["logprobs"].sum(dtype=float)
                for at, report in enumerate(self.reports)
            ]
        )
        return np.where(totals == -np.inf, MINUS_INFINITY, totals)


def shares(logprobs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Shares that stay right when the probabilities themselves underflow."""
    weights: NDArray[np.float64] = np.exp(logprobs - logprobs.max())
    normalised: NDArray[np.float64] = weights / weights.sum()
    return normalised


def token_counts(questions: list[ScoredQuestion]) -> tuple[int, int]:
    """The tokens of all prompts (each once) and choices, and how many were not computed."""
    asked = sum(question.tokens for question in questions)
    computed = sum(report.computed for question in questions for report in question.reports)
    return asked, max(0, asked - computed)


@contextmanager
def naming(question: str) -> Iterator[None]:
    """An error's message names the question. Its `param` stays the bare field, as clients of these
    routes expect."""
    try:
        yield
    except RequestError as error:
        message = error.within(question).message if question else error.message
        raise RequestError(message, error.param, error.status, error.code) from None


async def score_questions(
    request: JoinRequest,
    template: ChoicesJob,
    model: ServedModel,
    service: Service,
    blames_the_question: bool = False,
) -> list[ScoredQuestion]:
    """An error's message names its question, and its `param` either that or the field within."""
    try:
        async with aclosing(_rounds(request, template, model, service)) as rounds:
            return [own async for joined in rounds for own in await _run(joined, template, model)]
    except RequestError as error:
        name, _, field = (error.param or "").partition(".")
        if not name or all(name != question.name for question in request.questions):
            raise
        param = name if blames_the_question else field or None
        raise RequestError(error.message, param, error.status, error.code) from None


async def _rounds(
    request: JoinRequest, template: ChoicesJob, model: ServedModel, service: Service
) -> AsyncGenerator[list[JoinedQuestion], None]:
    """The tokenised questions: all at once, unless their ids would take more memory than a body
    may, or than the request's `most_ids`. What questions inherit can make a small body into any
    number of ids."""
    per_token, most_ids = template.views.values_per_token, service.settings.max_body_bytes // 8
    most_ids = min(most_ids, request.most_ids or most_ids)
    check_reply_size(per_token * sum(len(q.choices) for q in request.questions), service, "choices")
    request, waiting, values = replace(request, window=model.window), request.questions, 0
    while waiting:
        joined: list[JoinedQuestion] = []
        room = max(1, most_ids)
        while waiting and room > 0:
            part = replace(request, questions=_first_part(waiting), most_ids=room)
            answer = await model.workers.join(part)
            for asked, question in zip(waiting, answer, strict=False):
                with naming(asked.name):
                    _check_choices(question.question, template, model)
                values += per_token * sum(map(len, question.question.choices))
                room -= question.tokens
            check_reply_size(values, service, "choices")
            joined += answer
            waiting = waiting[len(answer) :]
        yield joined


def _first_part(questions: tuple[QuestionText, ...]) -> tuple[QuestionText, ...]:
    choices = np.cumsum([len(question.choices) for question in questions])
    return questions[: max(1, int(np.searchsorted(choices, _CHOICES_PER_CALL, side="right")))]


async def _run(
    joined: list[JoinedQuestion], template: ChoicesJob, model: ServedModel
) -> list[ScoredQuestion]:
    job = replace(template, questions=tuple(question.question for question in joined))
    async with aclosing(model.run(job)) as batches:
        reports = [report async for batch in batches for report in batch]
    in_order = iter(sorted(reports, key=lambda report: report.index))
    return [
        ScoredQuestion(
            q.tokens,
            q.question.choices,
            q.question.ends_with_eos,
            q.prompt_tail,
            list(islice(in_order, len(q.question.choices))),
        )
        for q in joined
    ]


def _check_choices(question: Question, template: ChoicesJob, model: ServedModel) -> None:
    spellings = [tuple(choice.tolist()) for choice in question.choices]
    pieces = model.vocabulary.pieces
    if template.search and not all(pieces[token] for ids in spellings for token in ids):
        raise RequestError(
            'With `tokenizations: "all"`, every id of a choice must stand for text.', "choices"
        )
    events = map(model.vocabulary.join, spellings) if template.search else spellings
    if len(set(events)) < len(spellings):
        raise RequestError("`choices` has duplicates: two come to the same tokens.", "choices")
