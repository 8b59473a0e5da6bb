"""`POST /v1/choices`: how likely is each of these continuations?"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, NotRequired

import numpy as np
from pydantic import AfterValidator, Field, StrictInt, field_validator
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import RequestError, invalid
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.requests import QuestionText
from logprobe_workers.text.tokens.decoding import decode_prompt
from logprobe_workers.text.tokens.vocabulary import Vocabulary
from serve_app.api.dialects.fields.generation import GenerationFields
from serve_app.api.dialects.fields.messages import Messages, TemplateFields, to_conversation
from serve_app.api.dialects.fields.prompts import TextOrIds
from serve_app.api.dialects.fields.views import TopLogprobs, ViewFields, to_views
from serve_app.api.dialects.openai import Fingerprinted, fingerprinted
from serve_app.api.http import body as http
from serve_app.api.planning.choices import ScoredQuestion, score_choices, softmax
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.requests import ChoicesRequest, Input, TextOptions
from serve_app.api.planning.service import Service
from serve_app.api.replies.alternatives import MINUS_INFINITY
from serve_app.api.replies.entries import Entry, EntryWriter
from serve_app.api.replies.lazy_json import LazyList
from serve_app.api.replies.usage import Usage, usage


def _none_empty(choices: list[str | Ids]) -> list[str | Ids]:
    if not all(map(len, choices)):
        raise http.FieldError("has an empty choice")
    return choices


Choices = Annotated[
    list[TextOrIds],
    Field(min_length=1, fail_fast=True),
    http.length_at_most("max_choices", "choices"),
    AfterValidator(_none_empty),
]


class QuestionFields(http.Fields):
    prompt: TextOrIds | None = None
    messages: Messages | None = None
    choices: Choices | None = None


Items = Annotated[
    list[QuestionFields],
    Field(min_length=1, fail_fast=True),
    http.length_at_most("max_prompts", "questions"),
]


class ChoicesBody(ViewFields, TemplateFields, QuestionFields):
    items: Items | None = None
    terminator: str = Field("", max_length=1024)
    require_eos: bool = False
    length_normalization: Literal["none", "token", "byte"] = "none"
    tokenizations: Literal["canonical", "all"] = "canonical"
    tolerance: float = Field(0.001, ge=0)
    max_nodes: Annotated[int, Field(ge=0), http.at_most("max_search_nodes")] | None = None
    top_logprobs: TopLogprobs = 0
    add_special_tokens: bool | None = None
    start_token_id: StrictInt | None = Field(None, ge=0, lt=2**31)

    unsupported: ClassVar[http.NeutralValues] = GenerationFields.unsupported | {
        "stream": (False,),
        "post_sampling_probs": (False,),
        "truncate_prompt_tokens": (),
        "logprobs_temperature": (1,),
    }

    @field_validator("items", mode="before")
    @classmethod
    def _refuse_options_inside(cls, items: Any) -> Any:
        options = {*cls.model_fields, *cls.unsupported} - {*QuestionFields.model_fields}
        return http.refuse_inside(items, options)

    @field_validator("reasoning_effort")
    @classmethod
    def _no_reasoning(cls, effort: str) -> str:
        if effort != "none":
            raise http.UnsupportedField
        return effort


class Bounds(TypedDict):
    lower: float
    upper: float
    converged: bool


class ScoredChoice(TypedDict):
    index: int
    text: str
    logprob: float
    absolute_prob: float
    relative_prob: float
    is_greedy: bool
    tokens: LazyList[Entry]
    bounds: NotRequired[Bounds]


class QuestionResult(TypedDict):
    index: int
    best_index: int
    best_text: str
    total_prob: float
    prompt_tail: str
    warnings: list[str]
    choices: list[ScoredChoice]


class QuestionResults(Fingerprinted):
    object: Literal["list"]
    data: LazyList[QuestionResult]
    usage: Usage


async def compare(body: ChoicesBody, service: Service) -> QuestionResults:
    """Give each choice's probability after a prompt."""
    request = await off_loop_if_large(100 * len(body.items or ()), lambda: to_request(body))
    scores = await score_choices(request, service)
    model, views = scores.model, replace(scores.views, top_k=body.top_logprobs)
    entries = EntryWriter(model.spelling, views, len(body.watch_tokens))
    result = _ResultWriter(body, model.vocabulary, entries).result
    data = LazyList(map(result, range(len(request.questions)), request.questions, scores.questions))
    return QuestionResults(
        object="list", **fingerprinted(model), data=data, usage=usage(scores.counts)
    )


def to_request(body: ChoicesBody) -> ChoicesRequest:
    if body.items is not None and (body.prompt is not None or body.messages is not None):
        raise RequestError("Give `items`, or `prompt` or `messages`, but not both.", "items")
    shared, start = tuple(body.choices or ()), body.start_token_id
    items = {f"items[{at}].": item for at, item in enumerate(body.items or ())} or {"": body}
    return ChoicesRequest(
        model=body.model,
        salt=body.salt,
        questions=tuple(_question(item, path, shared, body) for path, item in items.items()),
        param="items" if body.items else "choices",
        text=TextOptions(body.add_special_tokens, body.special_tokens_as_text),
        terminator=body.terminator,
        require_eos=body.require_eos,
        start_id=None if start is None else Input(start, "start_token_id"),
        views=to_views(body, max(body.top_logprobs, 1)),  # `is_greedy` needs the best token
        tolerance=body.tolerance if body.tokenizations == "all" else None,
        max_nodes=body.max_nodes,
    )


def _question(
    item: QuestionFields, path: str, shared: tuple[str | Ids, ...], body: ChoicesBody
) -> QuestionText:
    if not (choices := tuple(item.choices or ()) or shared):
        raise invalid(f"{path}choices", "is required")
    choices_param = f"{path}choices" if item.choices else "choices"
    if item.prompt is not None and item.messages is None:
        return QuestionText(item.prompt, choices, f"{path}prompt", choices_param)
    if item.prompt is not None or item.messages is None:
        raise invalid(
            f"{path}prompt", f"and `{path}messages`: a question needs exactly one of the two"
        )
    if body.start_token_id is not None:
        raise invalid("start_token_id", "cannot go with `messages`, which their template begins")
    # Choices go on from the assistant's last words, unless the body says otherwise.
    last, unsaid = (
        item.messages[-1],
        body.continue_final_message is body.add_generation_prompt is None,
    )
    continues = unsaid and last.role == "assistant" and not last.tool_calls
    conversation = to_conversation(body, item.messages, f"{path}messages", continues)
    return QuestionText(conversation, choices, conversation.param, choices_param)


@dataclass(frozen=True)
class _ResultWriter:
    body: ChoicesBody
    vocabulary: Vocabulary
    entries: EntryWriter

    def result(self, index: int, asked: QuestionText, scored: ScoredQuestion) -> QuestionResult:
        logprobs = scored.logprobs
        shares = softmax(logprobs / self._lengths(scored))
        values = zip(asked.choices, logprobs.tolist(), shares.tolist(), strict=True)
        choices = [self._choice(scored, at, *choice) for at, choice in enumerate(values)]
        best = int(shares.argmax())
        return QuestionResult(
            index=index,
            best_index=best,
            best_text=choices[best]["text"],
            total_prob=float(np.exp(logprobs).sum()),
            prompt_tail=scored.prompt_tail,
            warnings=self._warnings(scored),
            choices=choices,
        )

    def _lengths(self, scored: ScoredQuestion) -> list[int]:
        if self.body.length_normalization == "byte":
            spelled = (ids[: len(ids) - scored.ends_with_eos] for ids in scored.choices)
            return [max(1, len(self.vocabulary.join(ids.tolist()))) for ids in spelled]
        by_token = self.body.length_normalization == "token"
        return [len(ids) if by_token else 1 for ids in scored.choices]

    def _choice(
        self, scored: ScoredQuestion, index: int, given: str | Ids, logprob: float, share: float
    ) -> ScoredChoice:
        scores = scored.scores(index)
        offsets: tuple[list[int], list[int]] = [], []
        if self.body.token_details:
            spelled = decode_prompt(scores["ids"], self.vocabulary)
            assert spelled.text_offsets is not None
            assert spelled.byte_offsets is not None
            offsets = spelled.text_offsets.tolist(), spelled.byte_offsets.tolist()
        choice = ScoredChoice(
            index=index,
            text=given if isinstance(given, str) else decode_prompt(given, self.vocabulary).text,
            logprob=logprob,
            absolute_prob=math.exp(logprob),
            relative_prob=share,
            is_greedy=bool((scores["ids"] == scores["top_ids"][:, 0]).all()),
            tokens=LazyList(self.entries.entries(scores, *offsets)),
        )
        if bounds := scored.reports[index].bounds:
            upper = MINUS_INFINITY if bounds.upper == -math.inf else bounds.upper
            choice["bounds"] = {"lower": logprob, "upper": upper, "converged": bounds.converged}
        return choice

    def _warnings(self, scored: ScoredQuestion) -> list[str]:
        warnings = []
        if scored.prompt_tail:
            warnings.append(
                "A token spans the join of prompt and choice, so `prompt_tail` is scored with "
                "every choice, and absolute values include its probability."
            )
        # In sorted order, a prefix of any choice is also a prefix of the very next.
        join = self.vocabulary.join
        spelled = sorted((join(ids.tolist()), at) for at, ids in enumerate(scored.choices))
        warnings += [
            f"Choice {shorter} is a prefix of choice {longer}, so the events overlap; a "
            "`terminator` or `require_eos` separates them."
            for (start, shorter), (whole, longer) in pairwise(spelled)
            if whole.startswith(start)
        ]
        return warnings
