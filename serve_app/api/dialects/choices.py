"""`POST /v1/choices`: how likely is each of these continuations?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, StrictInt, field_validator

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import ChoicesJob, Ids, Search
from logprobe_workers.text.requests import JoinRequest, QuestionText
from logprobe_workers.text.tokens.decoding import decode_prompt
from serve_app.api.dialects.replies import usage
from serve_app.api.fields.body import Fields, check_limit, refuse_inside
from serve_app.api.fields.generation import GenerationFields
from serve_app.api.fields.messages import Message, Messages, TemplateFields
from serve_app.api.fields.prompts import Source, TextOrIds, check_ids
from serve_app.api.fields.views import ViewFields
from serve_app.api.planning.choice_scoring import (
    ScoredQuestion,
    naming,
    score_questions,
    shares,
    token_counts,
)
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.alternatives import MINUS_INFINITY
from serve_app.api.replies.entries import EntryWriter, Json
from serve_app.api.replies.lazy_json import LazyList

# Bounds on the work of validation; the limits that settings can change are checked after it.
_MOST_VALIDATED = 1 << 17
Choices = Annotated[
    list[TextOrIds], Field(min_length=1, max_length=_MOST_VALIDATED, fail_fast=True)
]


class QuestionFields(Fields):
    prompt: TextOrIds | None = None
    messages: Messages | None = None
    choices: Choices | None = None


class ChoicesRequest(ViewFields, TemplateFields, QuestionFields):
    items: list[QuestionFields] | None = Field(
        None, min_length=1, max_length=_MOST_VALIDATED, fail_fast=True
    )
    terminator: str = Field("", max_length=1024)
    require_eos: bool = False
    length_normalization: Literal["none", "token", "byte"] = "none"
    tokenizations: Literal["canonical", "all"] = "canonical"
    tolerance: float = Field(0.001, ge=0)
    max_nodes: int | None = Field(None, ge=0)
    top_logprobs: int = Field(0, ge=0)
    top_p: float = Field(1, ge=0, le=1)
    add_special_tokens: bool | None = None
    start_token_id: StrictInt | None = Field(None, ge=0, lt=2**31)

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = GenerationFields.unsupported | {
        "stream": (False,),
        "post_sampling_probs": (False,),
        "truncate_prompt_tokens": (),
        "logprobs_temperature": (1,),
    }

    @field_validator("items", mode="before")
    @classmethod
    def _refuse_options_inside(cls, items: Any) -> Any:
        """Ignoring one such as `terminator` in the wrong place would change the result."""
        options = {*cls.model_fields, *cls.unsupported} - {*QuestionFields.model_fields}
        refuse_inside(items, "items", options)
        return items

    def continues(self, messages: list[Message]) -> bool:
        """Choices go on from the assistant's last words, unless the request says otherwise."""
        if self.continue_final_message is None and self.add_generation_prompt is None:
            return messages[-1].role == "assistant" and not messages[-1].tool_calls
        return super().continues(messages)


async def compare(body: ChoicesRequest, service: Service) -> Json:
    """Give each choice's probability after a prompt."""
    model, settings = await service.resolve(body.model), service.settings
    check_limit(body.top_logprobs, settings.max_top_logprobs, "top_logprobs")
    check_limit(body.max_nodes or 0, settings.max_search_nodes, "max_nodes")
    if body.items is not None and (body.prompt is not None or body.messages is not None):
        raise RequestError("Give `items`, or `prompt` or `messages`, but not both.", "items")
    check_limit(len(body.items or ()), settings.max_prompts, "items", "questions")
    if body.start_token_id is not None:
        check_ids([body.start_token_id], model, "start_token_id")
    if body.choices is not None:
        _check_choices(body.choices, model, service)
    questions = await off_loop_if_large(
        10 * sum(len(item.choices or ()) for item in body.items or [body]),
        lambda: tuple(_questions(body, model, service)),
    )
    views = await body.raw_views(body.top_logprobs, body.top_p, model, service)
    max_nodes = min(512, settings.max_search_nodes) if body.max_nodes is None else body.max_nodes
    template = ChoicesJob(
        questions=(),
        views=replace(views, top_k=max(views.top_k, 1)),  # `is_greedy` needs the best token
        search=Search(body.tolerance, max_nodes) if body.tokenizations == "all" else None,
        salt=body.salt,
    )
    request = JoinRequest(
        questions,
        settings.max_text_chars,
        body.add_special_tokens,
        body.terminator,
        body.require_eos,
        as_text=body.takes_as_text(has_messages=False),
        messages_as_text=body.takes_as_text(),
        start_id=body.start_token_id,
    )
    scored = await score_questions(request, template, model, service)
    asked, cached = token_counts(scored)
    writer = _ResultWriter(body, model, EntryWriter(model.spelling, views))
    data = LazyList(map(writer.result, range(len(scored)), questions, scored))
    return {
        "object": "list",
        "model": model.name,
        "system_fingerprint": model.fingerprint,
        "data": data,
        "usage": usage(asked, 0, cached),
    }


def _questions(
    body: ChoicesRequest, model: ServedModel, service: Service
) -> Iterator[QuestionText]:
    inherited = tuple(body.choices or ())
    for place, item in enumerate(body.items or [body]):
        name = f"items[{place}]" if body.items else ""
        with naming(name):
            question = _question(item, inherited, body, model, service)
        yield replace(question, name=name)


def _question(
    item: QuestionFields,
    inherited: tuple[str | Ids, ...],
    body: ChoicesRequest,
    model: ServedModel,
    service: Service,
) -> QuestionText:
    prompt: Source
    if item.prompt is not None and item.messages is None:
        prompt = item.prompt
    elif item.messages is not None and item.prompt is None:
        if body.start_token_id is not None:
            message = "`start_token_id` cannot go with `messages`, which their template begins."
            raise RequestError(message, "start_token_id")
        prompt = body.conversation(item.messages)
    else:
        raise RequestError("A question needs exactly one of `prompt` and `messages`.", "prompt")
    if isinstance(prompt, np.ndarray):
        check_ids(prompt, model, "prompt")
    choices = item.choices or body.choices
    if choices is None:
        raise RequestError("`choices` is required.", "choices")
    if choices is body.choices:
        return QuestionText(prompt, inherited)
    _check_choices(choices, model, service)
    return QuestionText(prompt, tuple(choices))


def _check_choices(choices: Choices, model: ServedModel, service: Service) -> None:
    check_limit(len(choices), service.settings.max_choices, "choices", "choices")
    if not all(map(len, choices)):
        raise RequestError("`choices` has an empty choice.", "choices")
    if ids := [choice for choice in choices if not isinstance(choice, str)]:
        check_ids(np.concatenate(ids), model, "choices")


@dataclass(frozen=True)
class _ResultWriter:
    body: ChoicesRequest
    model: ServedModel
    entries: EntryWriter

    def result(self, index: int, asked: QuestionText, scored: ScoredQuestion) -> Json:
        logprobs = scored.logprobs
        relative = shares(logprobs / self._lengths(scored))
        choices = [
            self._choice(at, asked, scored, logprob, share)
            for at, (logprob, share) in enumerate(
                zip(logprobs.tolist(), relative.tolist(), strict=True)
            )
        ]
        best = int(relative.argmax())
        return {
            "index": index,
            "best_index": best,
            "best_text": choices[best]["text"],
            "total_prob": float(np.exp(logprobs).sum()),
            "prompt_tail": scored.prompt_tail,
            "warnings": self._warnings(scored),
            "choices": choices,
        }

    def _lengths(self, scored: ScoredQuestion) -> list[int]:
        if self.body.length_normalization == "byte":
            spelled = (ids[: len(ids) - scored.ends_with_eos] for ids in scored.choices)
            return [max(1, len(self.model.vocabulary.join(ids.tolist()))) for ids in spelled]
        by_token = self.body.length_normalization == "token"
        return [len(ids) if by_token else 1 for ids in scored.choices]

    def _choice(
        self, index: int, asked: QuestionText, scored: ScoredQuestion, logprob: float, share: float
    ) -> Json:
        given, scores, vocabulary = (
            asked.choices[index],
            scored.scores(index),
            self.model.vocabulary,
        )
        offsets: tuple[list[int], list[int]] = [], []
        if self.body.token_details:
            spelled = decode_prompt(scores["ids"], vocabulary)
            assert spelled.text_offsets is not None
            assert spelled.byte_offsets is not None
            offsets = spelled.text_offsets.tolist(), spelled.byte_offsets.tolist()
        choice = {
            "index": index,
            "text": given if isinstance(given, str) else decode_prompt(given, vocabulary).text,
            "logprob": logprob,
            "absolute_prob": math.exp(logprob),
            "relative_prob": share,
            "is_greedy": bool((scores["ids"] == scores["top_ids"][:, 0]).all()),
            "tokens": LazyList(self.entries.entries(scores, *offsets)),
        }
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
        join = self.model.vocabulary.join
        spelled = sorted((join(ids.tolist()), at) for at, ids in enumerate(scored.choices))
        warnings += [
            f"Choice {shorter} is a prefix of choice {longer}, so the events overlap; a "
            "`terminator` or `require_eos` separates them."
            for (start, shorter), (whole, longer) in pairwise(spelled)
            if whole.startswith(start)
        ]
        return warnings
