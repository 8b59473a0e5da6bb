"""`POST /v1/rerank` and `/v1/score`: how relevant a causal reranker finds each document."""

from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, PlainValidator

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import ChoicesJob
from logprobe_workers.text.requests import JoinRequest, Pair, QuestionText
from serve_app.api.dialects.replies import new_id
from serve_app.api.fields.body import check_limit
from serve_app.api.fields.prompts import KeptTokens
from serve_app.api.fields.views import ModelFields
from serve_app.api.planning.choice_scoring import score_questions
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.entries import Json

_SHARES_OF_THE_BACKLOG = 8
_SCORE_PAIRS = (
    *(("queries", "documents"), ("queries", "items")),
    *(("text_1", "text_2"), ("data_1", "data_2")),
)


def _parse_text(value: Any) -> str:
    text = value.get("text") if isinstance(value, dict) else value
    if not isinstance(text, str):
        raise ValueError("must be text, or an object with `text`")
    return text


Text = Annotated[str, PlainValidator(_parse_text, json_schema_input_type=str | dict[str, Any])]
Texts = Annotated[
    list[Text],
    Field(min_length=1, max_length=1 << 17, fail_fast=True),
    BeforeValidator(
        lambda value: value if isinstance(value, list) else [value],
        json_schema_input_type=Text | list[Text],
    ),
]


class PairFields(ModelFields):
    instruction: str | None = None
    use_activation: bool = True
    max_tokens_per_doc: int = Field(0, ge=0)
    max_tokens_per_query: int = Field(0, ge=0)
    truncate_prompt_tokens: KeptTokens | None = None
    special_tokens_as_text: bool = True

    without_effect = ModelFields.without_effect | {"priority", "request_id"}
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "rank_fields": ([], ["text"]),
        "max_chunks_per_doc": (1,),
        "relevant_spans": (False,),
        "truncation_side": ("right",),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "logprobs_temperature": (1,),
    }


class RerankRequest(PairFields):
    query: Text
    documents: Texts
    top_n: int = Field(0, ge=0)
    return_documents: bool = True


class ScoreRequest(PairFields):
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None


async def rerank(body: RerankRequest, service: Service) -> Json:
    """Sort documents by their relevance to a query."""
    model = await service.resolve(body.model)
    odds, usage = await _log_odds([body.query], body.documents, "documents", body, model, service)
    scores, order = _scores(odds, body), np.argsort(-odds, kind="stable")[: body.top_n or None]
    results: list[Json] = [{"index": at, "relevance_score": scores[at]} for at in order.tolist()]
    for result in results if body.return_documents else ():
        result["document"] = {"text": body.documents[result["index"]]}
    head = {"id": new_id("rerank-"), "model": model.name}
    return head | {"usage": usage, "results": results}


async def score(body: ScoreRequest, service: Service) -> Json:
    """Give the relevance of each document to its query."""
    model = await service.resolve(body.model)
    given = {name for pair in _SCORE_PAIRS for name in pair if getattr(body, name) is not None}
    if (names := next((pair for pair in _SCORE_PAIRS if {*pair} == given), None)) is None:
        raise RequestError(
            "Give `queries` with `documents` or `items`, `text_1` with `text_2`, or `data_1` with "
            "`data_2`.",
            min(given, default="queries"),
        )
    queries, documents = (getattr(body, name) for name in names)
    if len(queries) not in (1, len(documents)):
        raise RequestError(
            f"`{names[0]}` has {len(queries)} texts; it needs one, or one for each of the "
            f"{len(documents)} in `{names[1]}`.",
            names[0],
        )
    odds, usage = await _log_odds(queries, documents, names[1], body, model, service)
    data = [
        {"index": index, "object": "score", "score": value}
        for index, value in enumerate(_scores(odds, body))
    ]
    head = {"id": new_id("score-"), "object": "list", "model": model.name}
    return head | {"usage": usage, "data": data}


async def _log_odds(
    queries: list[str],
    documents: list[str],
    param: str,
    body: PairFields,
    model: ServedModel,
    service: Service,
) -> tuple[NDArray[np.float64], Json]:
    check_limit(len(documents), service.settings.max_prompts, param, "documents")
    limits = body.max_tokens_per_query or None, body.max_tokens_per_doc or None
    most = model.window if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    questions = tuple(
        QuestionText(
            Pair(queries[at % len(queries)], document, body.instruction, *limits, most),
            (),
            name=f"{param}[{at}]",
        )
        for at, document in enumerate(documents)
    )
    # The backlog counts the query once for each document, so they go in rounds that leave room.
    most_ids = max(1, service.settings.max_backlog_tokens // _SHARES_OF_THE_BACKLOG)
    request = JoinRequest(
        questions,
        service.settings.max_text_chars,
        most_ids=most_ids,
        as_text=body.special_tokens_as_text,
    )
    job = ChoicesJob((), salt=body.salt)
    scored = await score_questions(request, job, model, service, blames_the_question=True)
    no, yes = np.array([question.logprobs for question in scored]).T
    tokens = sum(question.tokens - len(question.choices) for question in scored)
    return yes - no, {"prompt_tokens": tokens, "total_tokens": tokens}


def _scores(odds: NDArray[np.float64], body: PairFields) -> list[float]:
    scores: list[float] = (
        np.exp(-np.logaddexp(0, -odds)) if body.use_activation else odds
    ).tolist()
    return scores
