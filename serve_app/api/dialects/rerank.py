"""`POST /v1/rerank` and `/v1/score`: how relevant a causal reranker finds each document."""

from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import RequestError, invalid
from logprobe_workers.messages.reports import Column
from logprobe_workers.text.chat.conversation import IMAGE_MARK
from logprobe_workers.text.requests import Pair, QuestionText
from serve_app.api.dialects.fields.base import ModelFields
from serve_app.api.dialects.fields.content import Content, is_image, parse_content, parse_image
from serve_app.api.dialects.fields.messages import part_text
from serve_app.api.dialects.fields.prompts import KeptTokens
from serve_app.api.dialects.openai import Fingerprinted, fingerprinted, new_id
from serve_app.api.http.body import NeutralValues, length_at_most
from serve_app.api.planning.choices import ChoiceScores, score_choices
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.requests import ChoicesRequest, TextOptions
from serve_app.api.planning.service import Service

_SCORE_PAIRS = (
    *(("queries", "documents"), ("queries", "items")),
    *(("text_1", "text_2"), ("data_1", "data_2")),
)


def _parse_query(value: Any) -> str:
    if (query := _parse_document(value)).images:
        raise ValueError("must be text; only a document can be an image")
    return query.text


def _parse_text(value: Any) -> str:
    text = value.get("text") if isinstance(value, dict) else value
    if not isinstance(text, str):
        raise ValueError("must be text, or an object with `text`")
    return text


def _parse_document(value: Any) -> Content:
    """Reads a text, Jina's `image` with any `text`, vLLM's `content`, or one image part."""
    if not isinstance(value, dict):
        return Content(_parse_text(value))
    if "text" not in value and isinstance(value.get("content"), list):
        return parse_content(value["content"], part_text, ".content")
    if not ((image := value.get("image")) or is_image(value)):
        return Content(_parse_text(value))
    file = parse_image(image or value.get("image_url"), "")
    return Content(IMAGE_MARK + (_parse_text(value) if value.get("text") else ""), (file,))


_Given = str | dict[str, Any]
Item = TypeVar("Item")
Several = Annotated[
    list[Item],
    Field(min_length=1, fail_fast=True),
    length_at_most("max_prompts", "texts"),
    BeforeValidator(
        lambda value: value if isinstance(value, list) else [value],
        json_schema_input_type=_Given | list[_Given],
    ),
]
Text = Annotated[str, PlainValidator(_parse_query, json_schema_input_type=_Given)]
Texts = Several[Text]
Documents = Several[Annotated[Content, PlainValidator(_parse_document, _Given)]]


class PairFields(ModelFields):
    instruction: str | None = None
    use_activation: bool = True
    return_prompts: bool = False
    max_tokens_per_doc: int = Field(0, ge=0)
    max_tokens_per_query: int = Field(0, ge=0)
    truncate_prompt_tokens: KeptTokens | None = None
    special_tokens_as_text: bool = True

    without_effect = ModelFields.without_effect | {"priority", "request_id"}
    unsupported: ClassVar[NeutralValues] = {
        "rank_fields": ([], ["text"]),
        "max_chunks_per_doc": (1,),
        "relevant_spans": (False,),
        "truncation_side": ("right",),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "logprobs_temperature": (1,),
    }


class RerankBody(PairFields):
    query: Text
    documents: Documents
    top_n: int = Field(0, ge=0)
    return_documents: bool = True


class ScoreBody(PairFields):
    queries: Texts | None = None
    documents: Documents | None = None
    items: Documents | None = None
    text_1: Texts | None = None
    text_2: Documents | None = None
    data_1: Texts | None = None
    data_2: Documents | None = None


class PairUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class _Envelope(Fingerprinted):
    id: str
    usage: PairUsage


class DocumentText(TypedDict):
    text: str


class _PairDetails(TypedDict):
    """`total_prob` is that of the two answers together."""

    total_prob: float
    prompt: NotRequired[str]


class RankedDocument(_PairDetails):
    index: int
    relevance_score: float
    document: NotRequired[DocumentText]


class Ranking(_Envelope):
    results: list[RankedDocument]


class PairScore(_PairDetails):
    index: int
    object: Literal["score"]
    score: float


class PairScores(_Envelope):
    object: Literal["list"]
    data: list[PairScore]


async def rerank(body: RerankBody, service: Service) -> Ranking:
    """Sort documents by their relevance to a query."""
    request = to_request(body, [body.query], body.documents, ("query", "documents"))
    odds = _log_odds(scores := await score_choices(request, service))
    values, order = _relevance(odds, body), np.argsort(-odds, kind="stable")[: body.top_n or None]
    details = await _details(scores)
    results: list[RankedDocument] = [
        {"index": at, "relevance_score": values[at], **details[at]} for at in map(int, order)
    ]
    for result in results if body.return_documents else ():
        result["document"] = {"text": body.documents[result["index"]].text.replace(IMAGE_MARK, "")}
    return Ranking(**_envelope("rerank-", scores), results=results)


async def score(body: ScoreBody, service: Service) -> PairScores:
    """Give the relevance of each document to its query."""
    given = {name for pair in _SCORE_PAIRS for name in pair if getattr(body, name) is not None}
    if (names := next((pair for pair in _SCORE_PAIRS if {*pair} == given), None)) is None:
        raise RequestError(
            "Give `queries` with `documents` or `items`, `text_1` with `text_2`, or `data_1` with "
            "`data_2`.",
            min(given, default="queries"),
        )
    request = to_request(body, getattr(body, names[0]), getattr(body, names[1]), names)
    values = _relevance(_log_odds(scores := await score_choices(request, service)), body)
    data = [
        PairScore(index=at, object="score", score=values[at], **details)
        for at, details in enumerate(await _details(scores))
    ]
    return PairScores(**_envelope("score-", scores), object="list", data=data)


def to_request(
    body: PairFields, queries: list[str], documents: list[Content], params: tuple[str, str]
) -> ChoicesRequest:
    if len(queries) not in (1, len(documents)):
        each = f"one for each of the {len(documents)} in `{params[1]}`"
        raise invalid(params[0], f"has {len(queries)} texts; it needs one, or {each}")
    limits = (
        body.max_tokens_per_query or None,
        body.max_tokens_per_doc or None,
        body.truncate_prompt_tokens,
    )
    questions = []
    for at, document in enumerate(documents):
        query, param = (
            (queries[at], f"{params[0]}[{at}]") if queries[1:] else (queries[0], params[0])
        )
        images = document.images_at(path := f"{params[1]}[{at}]")
        pair = Pair(query, document.text, body.instruction, *limits, param, images)
        questions.append(QuestionText(pair, (), path))
    return ChoicesRequest(
        model=body.model,
        salt=body.salt,
        questions=tuple(questions),
        param=params[1],
        text=TextOptions(as_text=body.special_tokens_as_text),
        in_small_rounds=True,  # the backlog counts the query once for each document
        keeps_contexts=body.return_prompts,
    )


def _log_odds(scores: ChoiceScores) -> Column:
    no, yes = np.array([question.logprobs for question in scores.questions]).T
    odds: Column = yes - no
    return odds


async def _details(scores: ChoiceScores) -> list[_PairDetails]:
    totals = (float(np.exp(question.logprobs).sum()) for question in scores.questions)
    details, join = (
        [_PairDetails(total_prob=total) for total in totals],
        scores.model.vocabulary.join,
    )

    def add_prompts() -> None:
        for own, ids in zip(details, scores.contexts, strict=False):
            own["prompt"] = join(ids.tolist()).decode(errors="replace")

    await off_loop_if_large(sum(map(len, scores.contexts)) // 10, add_prompts)
    return details


def _relevance(odds: Column, body: PairFields) -> list[float]:
    values: list[float] = (
        np.exp(-np.logaddexp(0, -odds)) if body.use_activation else odds
    ).tolist()
    return values


def _envelope(id_prefix: str, scores: ChoiceScores) -> _Envelope:
    tokens = scores.counts.prompt - 2 * len(scores.questions)  # without the two answers of each
    counted = PairUsage(prompt_tokens=tokens, total_tokens=tokens)
    return _Envelope(id=new_id(id_prefix), **fingerprinted(scores.model), usage=counted)
